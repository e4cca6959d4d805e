#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "coordinator/membership/fleet.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace weightlift {

class ListeningPort;

// The gRPC connections of a coordinator's workers, each with a queue of commands. They take no
// thread. It shares its owner's lock, so that no command crosses from one connection of a worker to
// the next.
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
  class Link;
  class Service;

  // Both need the lock. The first closes any earlier link of the same process, and is
  // ALREADY_EXISTS if another process has its id.
  absl::Status Connect(std::shared_ptr<Link> link, internal::WorkerMessage first);
  void Disconnect(Link& link);

  std::mutex& mutex_;
  Listener& listener_;
  std::map<std::string, std::shared_ptr<Link>> links_;
};

}  // namespace weightlift
