#include "transport/mpi/launcher.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"

namespace weightlift {
namespace {

// A job launcher, and the variables in which it gives a task its rank and the number of tasks.
struct Launcher {
  std::string_view name;
  const char* rank_variable;
  const char* size_variable = nullptr;
};

constexpr Launcher kPmix = {"a PMIx launcher", "PMIX_RANK"};

constexpr std::array<Launcher, 6> kCountingLaunchers = {{
    // DeepSpeed, Accelerate and Kubeflow set these too.
    {"torchrun or a launcher like it", "RANK", "WORLD_SIZE"},
    {"a PMI launcher", "PMI_RANK", "PMI_SIZE"},
    {"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"},
    {"horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"},
}};

// These tell a task its rank, but not how many tasks there are.
constexpr std::array<Launcher, 6> kRankingLaunchers = {{
    kPmix,
    {"a PMI launcher", "PMI_RANK"},
    {"a PMI launcher", "PMI_ID"},
    {"PALS", "PALS_RANKID"},
    {"aprun", "ALPS_APP_PE"},
    {"an indexed Kubernetes Job", "JOB_COMPLETION_INDEX"},
}};

std::optional<int> NumberIn(const char* variable) {
  int number = 0;
  if (variable == nullptr || !absl::SimpleAtoi(EnvironmentVariable(variable), &number)) return {};
  return number;
}

std::optional<LaunchedTask> TaskOf(const Launcher& launcher) {
  const std::optional<int> rank = NumberIn(launcher.rank_variable);
  if (!rank.has_value()) return std::nullopt;
  return LaunchedTask{.launcher = launcher.name,
                      .rank_variable = launcher.rank_variable,
                      .rank = *rank,
                      .tasks = NumberIn(launcher.size_variable)};
}

std::optional<LaunchedTask> SlurmTask() {
  std::optional<LaunchedTask> task = TaskOf({"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"});
  if (!task.has_value() || task->tasks.has_value()) return task;
  task->tasks = NumberIn("SLURM_NTASKS");
  // A batch script is one process, though it has rank 0 and the whole job's number of tasks. The
  // id of a step that srun did not start is absent, or too large for an int.
  const bool is_script = task->rank == 0 && !NumberIn("SLURM_STEP_ID").has_value();
  if (is_script && task->tasks != 1) return std::nullopt;
  return task;
}

// A server gives its address under a name for each version of PMIx that it speaks.
bool HasPmixServer() {
  return std::ranges::any_of(std::array{"", "2", "21", "3", "4", "41"}, [](const char* version) {
    return !EnvironmentVariable(absl::StrCat("PMIX_SERVER_URI", version).c_str()).empty();
  });
}

}  // namespace

std::string LaunchedTask::ToString() const {
  return absl::StrCat("task ", rank, tasks.has_value() ? absl::StrCat(" of ", *tasks) : "",
                      " under ", launcher, " (", rank_variable, "=", rank, ")");
}

std::optional<LaunchedTask> FindMpiTask() {
  if (const std::optional<int> ranks = NumberIn("OMPI_COMM_WORLD_SIZE")) {
    if (*ranks <= 1) return std::nullopt;
    return LaunchedTask{.launcher = kMpirun,
                        .rank_variable = "OMPI_COMM_WORLD_RANK",
                        .rank = NumberIn("OMPI_COMM_WORLD_RANK").value_or(0),
                        .tasks = ranks};
  }
  if (!HasPmixServer()) return std::nullopt;
  // Under another server, Slurm's variables describe that server's daemons.
  const std::string job = EnvironmentVariable("PMIX_NAMESPACE");
  const std::optional<LaunchedTask> slurm = SlurmTask();
  if (!slurm.has_value() || !(job.empty() || job.starts_with("slurm"))) return TaskOf(kPmix);
  if (slurm->tasks == 1) return std::nullopt;
  return slurm;
}

std::optional<LaunchedTask> FindUnjoinedTask(bool alone_in_mpi) {
  bool counted = alone_in_mpi || NumberIn("OMPI_COMM_WORLD_SIZE") == 1;
  if (const std::optional<LaunchedTask> task = SlurmTask(); task.has_value() && !counted) {
    if (task->tasks != 1) return task;
    counted = true;
  }
  // One launcher's only task may be another launcher.
  for (const Launcher& launcher : kCountingLaunchers) {
    const std::optional<LaunchedTask> task = TaskOf(launcher);
    if (!task.has_value() || !task->tasks.has_value()) continue;
    if (task->tasks > 1) return task;
    counted = true;
  }
  for (const Launcher& launcher : kRankingLaunchers) {
    const std::optional<LaunchedTask> task = TaskOf(launcher);
    if (task.has_value() && (task->rank > 0 || !counted)) return task;
  }
  return std::nullopt;
}

}  // namespace weightlift
