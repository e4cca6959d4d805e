// What the launcher that started this process says of it, in the environment.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace weightlift {

// This process, as one of those that a launcher has started.
struct LaunchedTask {
  // Such as "task 1 of 2 under srun (SLURM_PROCID=1)".
  std::string ToString() const;

  std::string_view launcher;
  std::string_view rank_variable;
  int rank = 0;
  // Absent if the launcher does not say.
  std::optional<int> tasks;
};

inline constexpr std::string_view kMpirun = "mpirun";

// The task, if mpirun or a launcher with a PMIx server started it and it may not be the only one.
std::optional<LaunchedTask> FindMpiTask();

// For a process that has joined no others: the task, if a launcher may have started several.
// `alone_in_mpi` says that the launcher's PMIx server has counted just this one.
std::optional<LaunchedTask> FindUnjoinedTask(bool alone_in_mpi);

}  // namespace weightlift
