#include "cli/job_host.h"

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/child.h"
#include "cli/console.h"
#include "cli/log_output.h"
#include "cli/report_output.h"
#include "worker/resident/share_server.h"

namespace weightlift {

absl::StatusOr<std::unique_ptr<WorkerRuntime>> OpenJobRuntime(
    const Flags& flags, std::unique_ptr<Transport> transport,
    const std::vector<DeviceInfo>& devices, Worker::Options options, const Waker& waker) {
  if (!flags.command.empty()) options.host.sharing = Sharing::kShareable;
  WL_ASSIGN_OR_RETURN(Devices opened, OpenDevices(devices));
  auto runtime = std::make_unique<WorkerRuntime>(std::move(opened), std::move(transport),
                                                 std::move(options), waker);
  if (flags.command.empty()) return runtime;
  WL_ASSIGN_OR_RETURN(const SocketFolder folder, SocketFolder::Create());
  WL_RETURN_IF_ERROR(ShareServer::Start(runtime->worker(), {.path = folder.socket()}).status());
  return runtime;
}

void PrintJobResult(const JobResult& result, const Flags& flags) {
  if (!flags.command.empty() && !flags.json && !flags.digest) {
    // Leaves stdout to the command.
    return Say(absl::StrFormat("loaded %s in %.2f s", Quote(result.report.name()),
                               result.report.seconds()));
  }
  const ShardList shards = [&](auto visit) {
    if (result.digests == nullptr) return;
    Digests::Cursor first;
    result.digests->ForEach(
        [&](const v1::ShardReport& shard) {
          visit(shard);
          return true;
        },
        first);
  };
  PrintReport(result.report, shards, flags.json);
}

absl::StatusOr<int> RunCommand(Worker& worker, const std::vector<std::string>& command,
                               const std::string& name, uint64_t version) {
  WL_ASSIGN_OR_RETURN(const SocketFolder folder, SocketFolder::Create());
  WL_ASSIGN_OR_RETURN(const auto server, ShareServer::Start(worker, {.path = folder.socket()}));
  FlushLog();  // The command writes to the same stderr.
  return RunChild(command, WeightsVariables(folder, name, version));
}

void ExitSoonWhateverHappens(int exit_status) {
  std::thread([exit_status] {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    FlushLog();
    std::_Exit(exit_status);
  }).detach();
}

}  // namespace weightlift
