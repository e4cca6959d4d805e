#include "loader/save/transaction.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/small_file.h"
#include "base/testing.h"
#include "loader/checkpoint/scan.h"
#include "loader/save/file_set.h"
#include "loader/storage/local/local_folder.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

// How a folder's changes end.
enum class Fault : uint8_t { kKill, kOneError, kLostAnswer };

// A local folder whose change number `at` meets a fault.
class FaultyFolder final : public WritableFolder {
 public:
  FaultyFolder(const std::string& path, bool has_links, Fault fault, int at)
      : real_(NewLocalFolder(path)), has_links_(has_links), fault_(fault), left_(at) {}

  bool has_failed() const { return left_ < 0; }

  absl::Status Lock() override { return real_->Lock(); }
  absl::StatusOr<std::unique_ptr<FileWriter>> NewFile(const std::string& name,
                                                      uint64_t size) override {
    WL_RETURN_IF_ERROR(Do([] { return absl::OkStatus(); }));
    return real_->NewFile(name, size);
  }
  absl::Status Put(const std::string& name, const std::string& contents,
                   const std::string& temporary) override {
    return Do([&] { return real_->Put(name, contents, temporary); });
  }
  absl::Status Link(const std::string& name, const std::string& new_name) override {
    return has_links_ ? Do([&] { return real_->Link(name, new_name); })
                      : absl::UnimplementedError("");
  }
  absl::Status Remove(const std::string& name) override {
    return Do([&] { return real_->Remove(name); });
  }

 private:
  absl::Status Do(absl::FunctionRef<absl::Status()> change) {
    const int left = left_--;
    if (left > 0 || (left < 0 && fault_ != Fault::kKill)) return change();
    if (fault_ == Fault::kLostAnswer) change().IgnoreError();
    return absl::DataLossError("a fault");
  }

  const std::unique_ptr<WritableFolder> real_;
  const bool has_links_;
  const Fault fault_;
  int left_;
};

// What is in the folder before.
enum class Old : uint8_t { kNothing, kOurs, kSingleFile };

// A model is known by its one letter, which names its tensors and is its config's value.
class TransactionTest : public testing::TestWithParam<std::tuple<bool, Fault, Old, bool>> {
 protected:
  static std::string ConfigOf(char model) {
    return absl::StrCat(R"({"model": ")", std::string(1, model), "\"}");
  }

  absl::Status Save(WritableFolder& target, const std::string& path, char model, bool overwrite) {
    const std::string id(4, model);
    const bool has_config = std::get<3>(GetParam());
    Transaction::Options options{*storage_, target, path, id, overwrite};
    if (has_config) options.companions[kConfigName] = ConfigOf(model);
    Transaction transaction(std::move(options));
    const std::vector<SavedTensor> tensors = {{.name = id + "0", .shape = {1}},
                                              {.name = id + "1", .shape = {1}}};
    const std::vector<SavedFile> files = DivideIntoFiles(tensors, 1, 1);
    const absl::Status status = [&]() -> absl::Status {
      WL_RETURN_IF_ERROR(transaction.Begin());
      WL_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                          transaction.NameFiles(files.size()));
      for (size_t i = 0; i < files.size(); ++i) {
        const std::string bytes = HeaderOf(files[i], tensors, "pt", id) + model;
        WL_ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> writer,
                            target.NewFile(names[i], bytes.size()));
        WL_RETURN_IF_ERROR(writer->Append(std::as_bytes(std::span(bytes))));
        WL_RETURN_IF_ERROR(writer->Finish());
      }
      std::vector<std::string> warnings;
      return transaction.Commit(
          [&](std::span<const std::string> as) { return IndexOf(files, as, tensors, {.id = id}); },
          warnings);
    }();
    transaction.Abort();
    return status;
  }

  // The model that loads, or '-'.
  char Loaded(const std::string& path) {
    const absl::StatusOr<Scan> scan = ScanCheckpoint(*storage_, path, {});
    if (!scan.ok()) return '-';
    const char model = scan->manifest.tensors().front().name[0];
    for (const StoredTensor& tensor : scan->manifest.tensors()) EXPECT_EQ(tensor.name[0], model);
    if (std::get<3>(GetParam())) {
      EXPECT_THAT(ReadSmallFile(path + "/config.json").value_or(""),
                  testing::HasSubstr(ConfigOf(model).substr(1)));
    }
    return model;
  }

  std::unique_ptr<Storage> storage_ = NewLocalStorage();
};

TEST_P(TransactionTest, LeavesTheOldOrTheNewWhereverItIsCutShort) {
  const bool has_links = std::get<0>(GetParam());
  const auto fault = std::get<1>(GetParam());
  const Old old = std::get<2>(GetParam());
  const bool has_config = std::get<3>(GetParam());
  const auto sound = [&](const std::string& path) {
    return FaultyFolder(path, has_links, fault, 1000);
  };
  for (int at = 0;; ++at) {
    SCOPED_TRACE(at);
    ScratchFolder scratch;
    const std::string& path = scratch.path();
    scratch.Write("notes.txt", "mine");
    if (old == Old::kOurs) {
      FaultyFolder folder = sound(path);
      WL_ASSERT_OK(Save(folder, path, 'a', false));
    } else if (old == Old::kSingleFile) {
      const std::vector<SavedTensor> tensors = {{.name = "a", .shape = {1}}};
      scratch.Write("model.safetensors", HeaderOf({{0}}, tensors, "pt", "") + "a");
      if (has_config) scratch.Write("config.json", ConfigOf('a'));
    }
    bool has_failed = false;
    absl::Status status;
    {
      FaultyFolder folder(path, has_links, fault, at);
      status = Save(folder, path, 'b', old != Old::kNothing);
      has_failed = folder.has_failed();
    }
    const char before = old == Old::kNothing ? '-' : 'a';
    const char now = Loaded(path);
    // Without links, new shards beside a single file make the folder ambiguous for a moment.
    const bool may_refuse =
        old == Old::kSingleFile && !status.ok() &&
        (!has_links || absl::StrContains(absl::StrJoin(*storage_->List(path), " "), "model-0"));
    if (!may_refuse || now != '-') {
      EXPECT_EQ(now, status.ok() ? 'b' : before) << status;
    }

    {
      FaultyFolder folder = sound(path);
      WL_ASSERT_OK(Save(folder, path, 'c', now != '-' || old != Old::kNothing || has_config));
    }
    EXPECT_EQ(Loaded(path), 'c');
    const std::vector<std::string> names = storage_->List(path).value();
    EXPECT_EQ(names.size(), has_config ? 5 : 4) << absl::StrJoin(names, " ");
    if (has_links) {
      EXPECT_THAT(names, testing::Contains("model-00001-of-00002.safetensors"));
    }
    EXPECT_EQ(ReadSmallFile(path + "/notes.txt").value_or(""), "mine");
    if (!has_failed) break;
  }
}

INSTANTIATE_TEST_SUITE_P(
    All, TransactionTest,
    testing::Combine(testing::Bool(),
                     testing::Values(Fault::kKill, Fault::kOneError, Fault::kLostAnswer),
                     testing::Values(Old::kNothing, Old::kOurs, Old::kSingleFile),
                     testing::Bool()));

}  // namespace
}  // namespace weightlift
