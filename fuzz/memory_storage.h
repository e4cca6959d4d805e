#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "loader/storage/storage.h"

namespace weightlift {

// A Storage in memory: one folder of files that can be scanned but not loaded.
class MemoryStorage final : public Storage {
 public:
  static constexpr const char* kFolder = "/model";

  // The file may be said to go on after `contents`, with zeros.
  void Put(const std::string& name, std::string contents, std::optional<uint64_t> size = {}) {
    const uint64_t bytes = size.value_or(contents.size());
    files_[name] = {std::move(contents), bytes};
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override {
    if (path == kFolder) return EntryKind::kFolder;
    if (files_.contains(NameOf(path))) return EntryKind::kFile;
    return Missing(path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& /*folder*/) override {
    std::vector<std::string> names;
    names.reserve(files_.size());
    for (const auto& [name, content] : files_) names.push_back(name);
    return names;
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    const auto file = files_.find(NameOf(path));
    if (file == files_.end()) return Missing(path);
    return std::make_unique<OpenFile>(path, file->second);
  }

  std::unique_ptr<ReadQueue> NewQueue(int /*depth*/, Fallbacks& /*fallbacks*/) override {
    return nullptr;
  }

 private:
  // A file's first bytes and its size. The rest is zeros.
  struct Content {
    std::string start;
    uint64_t size = 0;
  };

  // A File that reads a Content.
  class OpenFile final : public File {
   public:
    OpenFile(std::string path, const Content& content)
        : path_(std::move(path)), content_(content) {}

    const std::string& path() const override { return path_; }
    uint64_t size() const override { return content_.size; }
    const std::string& identity() const override { return path_; }
    absl::Status CheckUnchanged() const override { return absl::OkStatus(); }
    Route RouteFor(uint64_t /*offset*/, uint64_t /*bytes*/, Fallbacks&) const override {
      return Route::kCached;
    }

    absl::Status Read(uint64_t offset, Scatter into) const override {
      const auto start = std::as_bytes(std::span(content_.start));
      for (const std::span<std::byte> part : into) {
        CHECK_LE(offset + part.size(), content_.size) << "a read runs past the end of its file";
        std::ranges::fill(part, std::byte{0});
        if (offset < start.size()) {
          std::copy_n(&start[offset], std::min(part.size(), start.size() - offset), part.begin());
        }
        offset += part.size();
      }
      return absl::OkStatus();
    }

   private:
    const std::string path_;
    const Content& content_;
  };

  static std::string NameOf(std::string_view path) {
    CHECK(absl::ConsumePrefix(&path, kFolder) && absl::ConsumePrefix(&path, "/") &&
          !path.starts_with("../") && path.find("/../") == std::string_view::npos)
        << "a path leaves the checkpoint's folder: " << Printable(path);
    return std::string(path);
  }

  static absl::Status Missing(const std::string& path) {
    return absl::NotFoundError(Printable(path) + " does not exist");
  }

  std::map<std::string, Content> files_;
};

}  // namespace weightlift
