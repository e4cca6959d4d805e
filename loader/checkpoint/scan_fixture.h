// A scratch checkpoint, for the tests of scanning and verifying.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "loader/checkpoint/scan.h"
#include "loader/checkpoint/testing.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {

// A test fixture that writes files into a scratch folder and scans them.
class ScanFixture : public testing::Test {
 protected:
  using Names = std::vector<std::string>;

  // Writes a file with a tensor of 4 bytes for each name.
  void Put(std::string_view file, const Names& names) const {
    std::vector<TestTensor> tensors;
    for (const std::string& name : names) tensors.push_back({name, DType::kU8, {4}, "data"});
    WriteSafetensors(folder_, file, tensors);
  }

  // `weight_map` is JSON without its braces.
  void PutIndex(std::string_view weight_map,
                std::string_view file = "model.safetensors.index.json") const {
    folder_.Write(file, absl::StrCat(R"({"weight_map": {)", weight_map, "}}"));
  }

  std::string Path(std::string_view name) const { return absl::StrCat(folder_.path(), "/", name); }

  absl::StatusOr<Scan> ScanAt(std::string_view at = "") const {
    return ScanCheckpoint(*storage_, Path(at), options_);
  }

  // Expects exactly these tensors, and a warning with `warning` in it or else none.
  void ExpectLoads(const Names& names, std::string_view warning = "",
                   std::string_view at = "") const {
    WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt(at));
    Names found;
    for (const StoredTensor& tensor : scan.manifest.tensors()) found.push_back(tensor.name);
    EXPECT_THAT(found, testing::UnorderedElementsAreArray(names));
    if (warning.empty()) {
      EXPECT_EQ(scan.warnings, Names());
    } else {
      EXPECT_THAT(scan.warnings, testing::Contains(testing::HasSubstr(std::string(warning))));
    }
  }

  // Expects a refusal of one line that has a cure and all of `words`.
  void ExpectRefused(const Names& words, std::string_view at = "") const {
    const absl::Status status = ScanAt(at).status();
    ASSERT_TRUE(IsRefusal(status)) << status;
    EXPECT_TRUE(absl::StrContains(status.message(), "; ")) << status;
    EXPECT_FALSE(absl::StrContains(status.message(), '\n')) << status;
    for (const std::string& word : words) {
      EXPECT_TRUE(absl::StrContains(status.message(), word)) << word << " is not in " << status;
    }
  }

  const ScratchFolder folder_;
  const std::unique_ptr<Storage> storage_ = NewLocalStorage();
  ScanOptions options_;
};

}  // namespace weightlift
