#include "loader/checkpoint/manifest_wire.h"

#include <zstd.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/util/delimited_message_util.h"
#include "weightlift/internal/manifest.pb.h"

namespace weightlift {
namespace {

using google::protobuf::io::CodedOutputStream;
using google::protobuf::util::ParseDelimitedFromZeroCopyStream;

// Else a few bytes could ask for any amount of memory. Real manifests shrink about tenfold.
constexpr uint64_t kMostCompression = 256;
// No plain manifest starts so: its second byte is the tag of a field.
constexpr std::string_view kZstdMagic = "\x28\xb5\x2f\xfd";

absl::Status MalformedManifest() {
  return absl::InvalidArgumentError("the encoded manifest is malformed");
}

// Not through a StringOutputStream, which would clear all spare capacity for each message.
void AppendDelimited(const google::protobuf::Message& message, std::string& out) {
  const size_t bytes = message.ByteSizeLong();
  const size_t at = out.size();
  out.resize(at + CodedOutputStream::VarintSize64(bytes) + bytes);
  message.SerializeWithCachedSizesToArray(
      CodedOutputStream::WriteVarint64ToArray(bytes, reinterpret_cast<uint8_t*>(&out[at])));
}

}  // namespace

std::string EncodeManifest(const Manifest& manifest) {
  internal::Manifest message;
  message.set_tensors(manifest.tensors().size());
  for (const StoredFile& file : manifest.files()) {
    auto& out = *message.add_files();
    out.set_name(file.name);
    out.set_size(file.size);
    out.set_header_bytes(file.header_bytes);
    out.set_identity(file.identity);
    out.set_header_hash(file.header_hash);
    out.set_awaits_check(file.awaits_check);
    out.set_recorded_hash(file.recorded_hash);
    if (file.holder.has_value()) out.set_holder(*file.holder);
    out.set_remote(file.remote);
  }
  std::string encoded;
  AppendDelimited(message, encoded);
  internal::Manifest::Tensor out;
  for (const StoredTensor& tensor : manifest.tensors()) {
    out.Clear();
    out.set_name(tensor.name);
    out.set_dtype(DTypeName(tensor.dtype));
    out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    for (const Piece& piece : tensor.pieces) {
      auto& out_piece = *out.add_pieces();
      out_piece.set_file(piece.file);
      out_piece.set_offset(piece.offset);
      if (tensor.pieces.size() == 1) continue;
      out_piece.mutable_origin()->Assign(piece.origin.begin(), piece.origin.end());
      out_piece.mutable_shape()->Assign(piece.shape.begin(), piece.shape.end());
    }
    AppendDelimited(out, encoded);
  }
  return encoded;
}

std::string CompressManifest(std::string_view encoded) {
  std::string packed(ZSTD_compressBound(encoded.size()), '\0');
  const size_t bytes =
      ZSTD_compress(packed.data(), packed.size(), encoded.data(), encoded.size(), 1);
  if (ZSTD_isError(bytes) != 0 || encoded.size() > bytes * kMostCompression) {
    return std::string(encoded);
  }
  return packed.substr(0, bytes);
}

absl::StatusOr<std::string_view> PlainManifest(std::string_view encoded, std::string& buffer) {
  if (!encoded.starts_with(kZstdMagic)) return encoded;
  const uint64_t bytes = ZSTD_getFrameContentSize(encoded.data(), encoded.size());
  if (bytes > encoded.size() * kMostCompression) return MalformedManifest();
  buffer.resize(bytes);
  if (ZSTD_decompress(buffer.data(), bytes, encoded.data(), encoded.size()) != bytes ||
      buffer.starts_with(kZstdMagic)) {
    return MalformedManifest();
  }
  return buffer;
}

absl::StatusOr<Manifest> DecodeManifest(std::string_view encoded) {
  std::string buffer;
  WL_ASSIGN_OR_RETURN(encoded, PlainManifest(encoded, buffer));
  if (encoded.size() > INT_MAX) return MalformedManifest();
  google::protobuf::io::ArrayInputStream stream(encoded.data(), static_cast<int>(encoded.size()));
  const auto read = [&](google::protobuf::Message& part) {
    part.Clear();
    return ParseDelimitedFromZeroCopyStream(&part, &stream, nullptr);
  };
  internal::Manifest message;
  if (!read(message) || message.tensors() > std::min(encoded.size(), kMaxTensors)) {
    return MalformedManifest();
  }
  std::vector<StoredFile> files;
  files.reserve(message.files_size());
  for (const auto& file : message.files()) {
    files.push_back({.name = std::string(file.name()),
                     .size = file.size(),
                     .header_bytes = file.header_bytes(),
                     .identity = std::string(file.identity()),
                     .header_hash = file.header_hash(),
                     .remote = file.remote(),
                     .awaits_check = file.awaits_check(),
                     .recorded_hash = file.recorded_hash(),
                     .holder = file.has_holder() ? std::optional(file.holder()) : std::nullopt});
  }
  std::vector<StoredTensor> tensors;
  tensors.reserve(message.tensors());
  for (internal::Manifest::Tensor tensor; tensors.size() < message.tensors();) {
    if (!read(tensor)) return MalformedManifest();
    const std::optional<DType> dtype = ParseDType(tensor.dtype());
    if (!dtype) {
      return absl::InvalidArgumentError(absl::StrCat(
          "tensor ", Quote(tensor.name()), " has the unknown dtype ", Quote(tensor.dtype())));
    }
    StoredTensor& out = tensors.emplace_back();
    out.name = tensor.name();
    out.dtype = *dtype;
    out.shape.assign(tensor.shape().begin(), tensor.shape().end());
    out.pieces.reserve(tensor.pieces_size());
    for (const auto& piece : tensor.pieces()) {
      const bool whole = piece.shape().empty();
      out.pieces.push_back(
          {.file = piece.file(),
           .offset = piece.offset(),
           .origin = whole ? Dims(out.shape.size(), 0)
                           : Dims(piece.origin().begin(), piece.origin().end()),
           .shape = whole ? out.shape : Dims(piece.shape().begin(), piece.shape().end())});
    }
  }
  return Manifest::Create(std::move(files), std::move(tensors));
}

}  // namespace weightlift
