#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/membership/fleet.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace weightlift {

class ListeningPort;

// The gRPC connections of a coordinator's workers, each with a queue of commands. It shares its
// owner's lock, so that no command crosses from one connection of a worker to the next.
class WorkerLinks {
 public:
  // The owner's side. Its methods are called under the lock.
  class Listener {
   public:
    virtual ~Listener() = default;
    // `first` has the worker's state. An error refuses the connection.
    virtual absl::Status OnConnect(internal::WorkerMessage first) = 0;
    virtual void OnMessage(const std::string& worker, internal::WorkerMessage message) = 0;
    virtual void OnDisconnect(const std::string& worker) = 0;
  };

  // Both outlive it.
  WorkerLinks(std::mutex& mutex, Listener& listener) : mutex_(mutex), listener_(listener) {}

  // weightlift.internal.Fleet, through which workers connect. This and the port outlive it.
  std::unique_ptr<grpc::Service> NewService(const ListeningPort& port);

  // Needs the lock. Commands for workers that are not connected are dropped.
  void Send(std::span<const Outgoing> commands);

  // Closes the link of a process that is known to have been replaced, if it still has one.
  void Evict(const std::string& worker);
  // For shutting down. The listener is not told, so results that are still on their way stand.
  void CloseAll();

 private:
  class Service;

  // A command in a worker's queue.
  struct Dispatch {
    std::shared_ptr<const internal::Command> command;
    // Serialized once for all workers that get the command.
    std::shared_ptr<const std::string> encoded;
  };

  // One connection of a worker.
  struct Link {
    std::string worker;
    uint64_t incarnation = 0;
    bool closed = false;
    std::deque<Dispatch> commands;
    std::condition_variable changed;

    void Close() {
      closed = true;
      changed.notify_all();
    }
  };

  // Closes any earlier link of the same process. ALREADY_EXISTS if another process has its id.
  absl::StatusOr<std::shared_ptr<Link>> Connect(internal::WorkerMessage first);
  void Receive(const Link& link, internal::WorkerMessage message);
  // Waits for the link's next command, and returns it encoded. Null once the link is closed.
  std::shared_ptr<const std::string> NextCommand(Link& link);
  void Close(Link& link);

  std::mutex& mutex_;
  Listener& listener_;
  std::map<std::string, std::shared_ptr<Link>> links_;
};

}  // namespace weightlift
