// Headers and indexes, through the scan to a manifest and its plan.

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "fuzz/memory_storage.h"
#include "fuzz/plan_checks.h"
#include "fuzz/targets.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan.h"
#include "loader/checkpoint/testing.h"

namespace weightlift {
namespace {

absl::Status ScanAndCheck(MemoryStorage& storage, const ScanOptions& options) {
  absl::StatusOr<Scan> scan = ScanCheckpoint(storage, MemoryStorage::kFolder, options);
  CHECK(scan.ok() || IsRefusal(scan.status())) << scan.status();
  WL_RETURN_IF_ERROR(scan.status());
  for (const std::string& warning : scan->warnings) CheckPlainText(warning);

  const std::string encoded = EncodeManifest(scan->manifest);
  auto manifest = std::make_shared<const Manifest>(DecodeManifest(encoded).value());
  CHECK(EncodeManifest(*manifest) == encoded);
  v1::LoadSpec spec;
  spec.set_preset("fsdp");
  spec.set_dtype("bf16");
  return PlanAndCheck(std::move(manifest), spec, 2);
}

// An input that starts with '{' is a header's JSON, in a file of ample size; a form feed starts the
// header of another rank of a sharded torch save. Any other input is a whole file.
absl::Status TakeHeader(std::string_view input) {
  constexpr uint64_t kAmpleBytes = uint64_t{1} << 62;
  MemoryStorage storage;
  if (!input.starts_with('{')) {
    storage.Put("model.safetensors", std::string(input));
    return ScanAndCheck(storage, {});
  }
  int rank = 0;
  for (const std::string_view json : absl::StrSplit(input, absl::MaxSplits('\f', 3))) {
    storage.Put(absl::StrFormat("shard-%05d-model-00001-of-00001.safetensors", ++rank),
                FrameSafetensors(json, ""), kAmpleBytes);
  }
  return ScanAndCheck(storage, {.allow_trailing_bytes = true, .accept_doubt = true});
}

std::string PieceHeader(std::string_view dtype, std::string_view origin, int bytes) {
  return absl::StrFormat(
      R"({"__metadata__":{"DCP_SHARDING_INFO":"{\"w\":{\"saved_offsets\":[%s]}}"},)"
      R"("w":{"dtype":"%s","shape":[4,4],"data_offsets":[0,%d]}})",
      origin, dtype, bytes);
}

std::vector<std::string> HeaderSeeds() {
  return {
      EncodeSafetensors({{"a", DType::kF32, {2, 1}, "12345678"}, {"b", DType::kU8, {}, "x"}},
                        R"({"format":"pt"})"),
      R"({"a":{"dtype":"F16","shape":[5,3,2],"data_offsets":[0,60]}})",
      R"({"b":["F6_E2M3",[4,4],[0,12]],"e":["F32",[0,7],[12,12]],"__metadata__":null})",
      R"({"\u001b\u202e":["I8",[3],[0,3]],"s":["F32",[],[3,7]],"s":["I32",[1],[3,7]]})",
      R"({"m.qweight":["I32",[1024,1024],[0,4194304]],"m.scales":["F16",[2],[4194304,4194308]]})",
      PieceHeader("F32", "0,0", 64) + "\f" + PieceHeader("F32", "4,0", 64),
      PieceHeader("F4", "0,0", 8) + "\f" + PieceHeader("F4", "0,2", 8) + "\f" +
          PieceHeader("F4", "4,0", 8) + "\f" + PieceHeader("F4", "4,2", 8),
  };
}

// The input is the index of a folder of four files.
absl::Status TakeIndex(std::string_view input) {
  const auto file_with = [](const char* first, const char* second) {
    return EncodeSafetensors({{first, DType::kF16, {2}, "1234"}, {second, DType::kU8, {1}, "5"}});
  };
  static const std::string first_file = file_with("a", "b");
  static const std::string second_file = file_with("b", "\xc3\xa9");
  MemoryStorage storage;
  storage.Put("1.safetensors", first_file);
  storage.Put("d/2.safetensors", second_file);
  for (const int rank : {1, 2}) {
    storage.Put(
        absl::StrFormat("shard-%d-m-1-of-1.safetensors", rank),
        FrameSafetensors(PieceHeader("U8", rank == 1 ? "0,0" : "4,0", 16), std::string(16, 'w')));
  }
  storage.Put("model.safetensors.index.json", std::string(input));
  return ScanAndCheck(storage, {.accept_doubt = true});
}

// NOLINTBEGIN(bugprone-suspicious-missing-comma)
std::vector<std::string> IndexSeeds() {
  const std::string small = R"({"weight_map":{"a":"1.safetensors"}})";
  std::string utf16 = "\xff\xfe";
  std::string utf32("\0\0\xfe\xff", 4);
  for (const char c : small) {
    utf16.append({c, 0});
    utf32.append({0, 0, 0, c});
  }
  return {
      small,
      "\xef\xbb\xbf" + small,
      utf16,
      utf32,
      R"({"metadata":{"total_size":10},"weight_map":{"a":"./1.safetensors",)"
      R"("b":"d\\2.safetensors","\u00e9":"d//2.safetensors"}})",
      R"({"weight_map":{"w":"shard-1-m-1-of-1.safetensors"},"metadata":{"total_size":32}})",
  };
}
// NOLINTEND(bugprone-suspicious-missing-comma)

}  // namespace

FuzzTarget HeaderTarget() { return {"header", TakeHeader, HeaderSeeds}; }
FuzzTarget IndexTarget() { return {"index", TakeIndex, IndexSeeds}; }

}  // namespace weightlift
