#include "coordinator/load/file_report.h"

#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

// So that a report stays within the size of message that gRPC clients take by default.
constexpr int kMaxListedFiles = 4096;

std::string Verification(size_t files, const std::vector<std::string>& unchecked) {
  if (unchecked.empty()) {
    return absl::StrCat("Checked ", Count(files, "file"),
                        files == 1 ? " against its hash." : " against their hashes.");
  }
  return absl::StrCat("Checked ", files - unchecked.size(), " of ", Count(files, "file"),
                      " against their hashes, and not ", ListSome(unchecked),
                      "; `weightlift verify` checks them all.");
}

}  // namespace

void ReportVersions(const Manifest& manifest, v1::Report& report) {
  for (const StoredFile& file : manifest.files()) {
    const size_t end = file.identity.find('\n');
    if (!file.remote || end == std::string::npos || !IsAddress(file.identity) ||
        SchemeOf(file.identity) == "hf" || report.file_versions_size() == kMaxListedFiles) {
      continue;
    }
    (*report.mutable_file_versions())[Printable(file.name)] =
        Printable(file.identity.substr(end + 1));
  }
}

void ReportChecks(const Manifest& manifest, std::span<const internal::FileOutcomes> outcomes,
                  v1::Report& report) {
  std::set<uint32_t> checked;
  std::set<uint32_t> uncached;
  bool any_hash = false;
  std::string cache_error;
  for (const internal::FileOutcomes& host : outcomes) {
    checked.insert(host.checked().begin(), host.checked().end());
    uncached.insert(host.uncached().begin(), host.uncached().end());
    any_hash = any_hash || host.any_hash();
    if (cache_error.empty()) cache_error = Printable(host.cache_error());
  }
  for (const internal::FileOutcomes& host : outcomes) {
    for (const uint32_t file : host.unchecked()) checked.erase(file);
  }
  std::vector<std::string> unchecked;
  for (uint32_t file = 0; file < manifest.files().size(); ++file) {
    const std::string name = Printable(manifest.files()[file].name);
    if (!checked.contains(file)) unchecked.push_back(name);
    auto& names = checked.contains(file) ? *report.mutable_checked_files()
                                         : *report.mutable_unchecked_files();
    if (names.size() < kMaxListedFiles) *names.Add() = name;
  }
  if (any_hash) report.set_verification(Verification(manifest.files().size(), unchecked));
  if (uncached.empty()) return;
  report.add_warnings(absl::StrCat(
      "--cache has not kept ", Count(uncached.size(), "file"), ": ",
      cache_error.empty() ? "a host keeps only those that it reads whole; run `weightlift fetch`"
                          : cache_error));
}

}  // namespace weightlift
