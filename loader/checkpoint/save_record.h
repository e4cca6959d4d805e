// What a save leaves for loads to find. docs/saving.md has the format.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace weightlift {

// The index's key for a SaveRecord.
inline constexpr std::string_view kRecordKey = "weightlift";
// The key in each file's __metadata__ for the id of its save.
inline constexpr std::string_view kSaveIdKey = "weightlift_save";

// The names of a save's temporary files start with this and its id. Its journal's ends so.
inline constexpr std::string_view kSavePrefix = ".weightlift-save-";
inline constexpr std::string_view kJournalSuffix = ".journal";

inline bool IsJournal(std::string_view name) {
  return name.starts_with(kSavePrefix) && name.ends_with(kJournalSuffix);
}

// Which save wrote an index, and its files' hashes.
struct SaveRecord {
  // Gives an empty record, and a `problem`, unless it is one of a known version.
  static SaveRecord FromJson(std::string_view json);
  std::string ToJson() const;

  std::string id;
  // As PublishedHash::Text, by the file's name.
  std::map<std::string, std::string, std::less<>> hashes;
  std::string problem;
};

}  // namespace weightlift
