#include "loader/checkpoint/formats.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/encoding.h"
#include "base/text.h"

namespace weightlift {
namespace {

using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

constexpr std::string_view kPickle =
    "a PyTorch pickle, which can run code when read; download the model's safetensors files, or "
    "convert it with torch.load(weights_only=True) and safetensors.torch.save_file";
constexpr std::string_view kGguf =
    "a GGUF model; download the model's safetensors files, or use a GGUF runtime";
constexpr std::string_view kHdf5 =
    "an HDF5 or Keras model; load it with Keras and save its weights as safetensors";
constexpr std::string_view kOnnx = "an ONNX model; export its weights as safetensors";
constexpr std::string_view kNumpy = "NumPy data; convert it with safetensors.numpy.save_file";
constexpr std::string_view kDcp =
    "a torch.distributed.checkpoint save in torch's own format; save it with "
    "HuggingFaceStorageWriter, which writes safetensors";
constexpr std::string_view kOrbax =
    "an Orbax checkpoint; restore it with Orbax and save it with safetensors.flax.save_file";
constexpr std::string_view kArchive = "an archive or a compressed file; unpack it first";

// Text that gives a kind of file away, and what to tell the user about that kind.
struct Sign {
  std::string_view text;
  std::string_view explanation;
};

constexpr auto kMagics = std::to_array<Sign>({
    {"GGUF", kGguf},
    {"\x89HDF\r\n", kHdf5},
    {"\x93NUMPY", kNumpy},
    {"\x80\x02", kPickle},
    {"\x80\x03", kPickle},
    {"\x80\x04", kPickle},
    {"\x80\x05", kPickle},
    {"PK\x03\x04",
     "a zip archive, such as the pickle that torch.save writes; download the model's safetensors "
     "files, unpack it, or convert it with safetensors.torch.save_file"},
    {"\x1f\x8b", "compressed with gzip; unpack it with gunzip"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it with unzstd"},
    {"\xfd\x37zXZ", "compressed with xz; unpack it with unxz"},
    {"BZh", "compressed with bzip2; unpack it with bunzip2"},
    {"\x04\x22\x4d\x18", "compressed with lz4; unpack it with unlz4"},
    {"7z\xbc\xaf", "a 7z archive; unpack it first"},
    {"Rar!", "a RAR archive; unpack it first"},
    {"\0\x05\x16\x07"sv,
     "an AppleDouble file of macOS attributes; use the file whose name lacks the leading '._'"},
});

constexpr std::string_view kAnnex = "a git-annex pointer; fetch the content with `git annex get`";
constexpr std::string_view kFlatLink =
    "a symbolic link that was copied as text; copy the checkpoint again, following links (cp -L)";

constexpr auto kPointers = std::to_array<Sign>({
    {"version https://git-lfs",
     "a Git LFS pointer; fetch the content with `git lfs pull` in its repository"},
    {"# xet version", "a Xet pointer; fetch the content with `hf download`, or with git-xet"},
    {"/annex/objects/", kAnnex},
    {".git/annex/objects/", kAnnex},
    {"../../blobs/", kFlatLink},
    {"XSym\n", kFlatLink},
});

constexpr auto kSuffixes = std::to_array<Sign>({
    {".distcp", kDcp},
    {"_CHECKPOINT_METADATA", kOrbax},
    {"_METADATA", kOrbax},
    {".ocdbt", kOrbax},
    {".bin", kPickle},
    {".pt", kPickle},
    {".pth", kPickle},
    {".ckpt", kPickle},
    {".pkl", kPickle},
    {".gguf", kGguf},
    {".h5", kHdf5},
    {".keras", kHdf5},
    {".onnx", kOnnx},
    {".npy", kNumpy},
    {".npz", kNumpy},
    {".msgpack", "Flax weights; convert them with safetensors.flax.save_file"},
    {".ckpt.index", "a TensorFlow checkpoint; convert it with safetensors.tensorflow.save_file"},
    {".zip", kArchive},
    {".tar", kArchive},
    {".tgz", kArchive},
    {".gz", kArchive},
    {".zst", kArchive},
    {".xz", kArchive},
    {".nemo", kArchive},
});

std::optional<std::string> ExplainText(std::string_view text, bool remote) {
  text = absl::StripAsciiWhitespace(text);
  const auto is_control = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  if (std::ranges::any_of(text, is_control)) return std::nullopt;
  for (const Sign& sign : kPointers) {
    if (absl::StrContains(text, sign.text)) return std::string(sign.explanation);
  }
  constexpr std::string_view kCure = "; check the address and your access, and download it again";
  const std::string quoted = QuoteStart(text, remote);
  if (text.starts_with('<')) {
    if (absl::StrContainsIgnoreCase(text, "html")) {
      return absl::StrCat("an HTML page, such as a sign-in or error page", kCure);
    }
    return absl::StrCat("XML, such as a server's error reply", quoted, kCure);
  }
  // A shorter text may be the start of a length field.
  if (text.size() < 8 || text.starts_with('{')) return std::nullopt;
  return absl::StrCat("text", quoted, kCure);
}

std::optional<std::string> Recognise(std::string_view start, bool remote) {
  if (start.size() >= 8 && std::ranges::all_of(start, [](char c) { return c == 0; })) {
    return "zeros at its start, as an unfinished download leaves a preallocated file; let the "
           "download finish, or download it again";
  }
  for (const Sign& sign : kMagics) {
    if (start.starts_with(sign.text)) return std::string(sign.explanation);
  }
  if (start.size() > 262 && start.substr(257, 5) == "ustar") return "a tar archive; unpack it";
  // A protobuf message that opens with a small version number and a string or message.
  if (start.size() > 8 && start[0] == 0x08 && start[1] > 0 && start[1] < 0x20 &&
      (start[2] == 0x12 || start[2] == 0x3a)) {
    return std::string(kOnnx);
  }
  return ExplainText(DecodeText(std::string(start)).value_or(""), remote);
}

}  // namespace

std::string QuoteStart(std::string_view start, bool remote) {
  return remote ? "" : absl::StrCat(" (", Quote(start.substr(0, 160)), ")");
}

std::optional<std::string> ExplainContent(std::string_view start, bool remote) {
  if (start.empty()) return "it is empty (0 bytes); download or copy it again";
  const std::optional<std::string> what = Recognise(start.substr(0, kSniffBytes), remote);
  if (!what) return std::nullopt;
  return absl::StrCat("it is ", *what);
}

std::optional<std::string> ExplainName(std::string_view name) {
  for (const Sign& sign : kSuffixes) {
    if (name.ends_with(sign.text)) return std::string(sign.explanation);
  }
  return std::nullopt;
}

}  // namespace weightlift
