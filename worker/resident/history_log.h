#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "loader/plan/name_history.h"

namespace weightlift {

// A persistent log of the histories of a worker's model names. Programs and their pinned versions
// outlast the worker, so it keeps these in files, where the next worker on the same socket finds
// them. Not thread-safe.
class HistoryLog {
 public:
  // Takes in what the file holds, and keeps it up to date from now on. The file need not exist,
  // and no other process may be using it.
  absl::Status KeepIn(const std::string& path);

  // After an error the entry is only in memory, until a later call succeeds.
  absl::Status Add(const internal::NameHistory& history);

  const NameHistories& histories() const { return histories_; }

 private:
  // One of the files that the log is kept in.
  struct Copy {
    std::string path;
    // False before the first entry, or after a failed write, which may have left half a line.
    bool whole = false;
  };

  absl::Status Read(const std::string& path);
  absl::Status Rewrite(Copy& copy) const;

  NameHistories histories_;
  std::vector<Copy> copies_;
};

// Where the worker on this socket keeps its log.
std::string HistoryPathBeside(const std::string& socket);

// Where it keeps a second copy if a reboot would erase the first, under $XDG_STATE_HOME. Empty if
// the socket is on a disk and outside /tmp, or the user has no home.
std::string LastingHistoryPath(const std::string& socket);

}  // namespace weightlift
