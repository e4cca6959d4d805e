#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "coordinator/server/worker_links.h"
#include "job/channel.h"
#include "transport/grpc/listening_port.h"

namespace weightlift {

// The leader's end of a gRPC channel: a server for the other hosts' workers. It has no API by which
// a caller could ask for another load or end this one. Thread-safe.
class LeaderEnd : private WorkerLinks::Listener {
 public:
  // No other worker may have `own_id`. `waker` is woken when Take has more, and outlives this.
  LeaderEnd(Endpoint endpoint, std::string own_id, const Waker& waker);
  ~LeaderEnd() override;

  // Starts to serve the workers, and `also` unless that is null. False if the port cannot be had.
  bool Listen(grpc::Service* also);
  // Hangs up on all callers, and waits for the calls to end.
  void Shutdown();

  ListeningPort& port() { return port_; }
  WorkerLinks& links() { return links_; }

  std::vector<Delivery::FromWorker> Take();
  void Send(std::span<const Outgoing> commands);
  // From now on, what workers say is dropped.
  void StopTaking();

 private:
  absl::Status OnConnect(internal::WorkerMessage first) override;
  void OnMessage(const std::string& worker, internal::WorkerMessage message) override;
  void OnDisconnect(const std::string& worker) override;
  void Add(Delivery::FromWorker received);

  const std::string own_id_;
  const Waker& waker_;
  std::mutex mutex_;
  std::vector<Delivery::FromWorker> received_;
  // The workers that have connected since the last Take. Commands so far are for their
  // predecessors.
  std::set<std::string> newcomers_;
  bool taking_ = true;
  WorkerLinks links_{mutex_, *this};
  ListeningPort port_;
  const std::unique_ptr<grpc::Service> service_ = links_.NewService(port_);
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace weightlift
