// Puts a new checkpoint into a folder at one stroke. docs/saving.md lists the steps.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "loader/storage/storage.h"
#include "loader/storage/writable_folder.h"

namespace weightlift {

inline constexpr const char* kConfigName = "config.json";

// One save's changes to its folder. Wherever they are cut short, a reader finds the old checkpoint
// or the new one, whole. For one thread at a time.
class Transaction {
 public:
  // The constructor's arguments. The storage and the folder are both of `path`, and outlive it.
  struct Options {
    Storage& storage;
    WritableFolder& folder;
    std::string path;
    // Of letters and digits, and no other save's.
    std::string id;
    bool overwrite = false;
    // Small files that belong to the checkpoint, such as its config, by name.
    std::map<std::string, std::string> companions;
  };

  explicit Transaction(Options options) : options_(std::move(options)) {}

  // Clears what killed saves have left. ALREADY_EXISTS if something would be replaced unasked.
  absl::Status Begin();
  // A file that exists from Begin until the end.
  std::string journal() const;

  // The names under which to write so many weight files.
  absl::StatusOr<std::vector<std::string>> NameFiles(size_t count);

  // Once those are durable. `index_of` gives the index for the files under some names. After an
  // error the old checkpoint is still there. What fails once the new one is in place is a warning.
  absl::Status Commit(absl::FunctionRef<std::string(std::span<const std::string>)> index_of,
                      std::vector<std::string>& warnings);
  // After Commit: the names that the files now have.
  const std::vector<std::string>& names() const { return names_; }

  // Removes what it has made, as far as it can. Nobody may be writing.
  void Abort();

 private:
  // What the folder holds.
  struct State {
    std::vector<std::string> listing;
    std::string config;
    // The file or index that the config names, or empty.
    std::string configured;
    // The indexes that a reader may use, and their files.
    std::set<std::string> indexed;
    // The saves that wrote those.
    std::set<std::string> ids;
    // The save whose checkpoint a reader gets, or empty.
    std::string current_id;
  };

  absl::StatusOr<State> Inspect() const;
  absl::Status AddIndex(const std::string& name, State& state) const;
  absl::StatusOr<std::string> Read(const std::string& name) const;
  absl::Status ClearLeftovers(const State& state);
  absl::Status SortCompanions(const State& state);

  std::string Temporary(std::string_view suffix) const;
  absl::Status Put(const std::string& name, const std::string& contents);
  absl::Status TakeEffect(const std::string& index);
  absl::Status Tidy(absl::FunctionRef<std::string(std::span<const std::string>)> index_of);

  Options options_;
  bool has_begun_ = false;
  bool can_link_ = false;
  std::set<std::string> taken_;      // Every name in the folder.
  std::set<std::string> old_files_;  // Of the checkpoint that is replaced, but for its index.
  // The companions that the folder lacks, and those that it has with other contents.
  std::map<std::string, std::string> absent_;
  std::map<std::string, std::string> differing_;
  std::vector<std::string> names_;
  std::vector<std::string> usual_names_;
};

}  // namespace weightlift
