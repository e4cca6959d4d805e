// What the names of a checkpoint's files say.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace weightlift {

// A parsed file name: "[shard-RANK-]STEM[-PART[-of-PARTS]][.VARIANT].safetensors", the same with
// the variant before the part, or the name of an index.
struct WeightsName {
  std::string name;
  bool is_index = false;
  std::string stem;
  std::string variant;
  // The rank that wrote the file, in torch's sharded saves. Counts from 1.
  std::optional<uint32_t> rank;
  std::optional<uint32_t> part;
  std::optional<uint32_t> parts;

  // Equal for the files of one series. A lone file has its own.
  std::string SetKey() const;
};

// Unset for hidden files and for names of neither weights nor an index. Dots are common in names,
// so what follows the last is a variant only if it is `asked_variant`, looks like one, or follows a
// conventional stem.
std::optional<WeightsName> ParseWeightsName(std::string_view name, std::string_view asked_variant);

// How sure it is that a stem names a folder's main weights. The surest is first.
enum class Standing : uint8_t { kMain, kConsolidated, kUnknown, kAccessory };
Standing StandingOf(std::string_view stem);

// Whether the number of a file that is alone, and gives no count, is more likely a shard's than a
// version or a training step. `name` has a part.
bool IsNumberedLikeAShard(const WeightsName& name);

// The name of another part of the same series. `name` has a part.
std::string NameOfPart(const WeightsName& name, uint32_t part);

// The name that a file will have, if `name` is one that downloaders use while they work.
std::optional<std::string_view> DownloadTarget(std::string_view name);

std::string JoinPath(std::string_view folder, std::string_view name);

}  // namespace weightlift
