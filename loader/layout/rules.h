// Layouts as users give them: a preset's name, or the text of a rule file.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// The preset whose rules depend on the checkpoint: see loader/family.
inline constexpr std::string_view kFamilyPreset = "tp";

// The rules of "replicate" or "fsdp".
std::optional<v1::Layout> PresetLayout(std::string_view name);

// Reads a rule file's JSON and checks it as CheckLayout does.
absl::StatusOr<v1::Layout> ParseLayout(std::string_view json);

// INVALID_ARGUMENT, naming the rule, for what is wrong whatever the checkpoint and the mesh.
absl::Status CheckLayout(const v1::Layout& layout);

// As a rule file, with a line for each rule.
std::string FormatLayout(const v1::Layout& layout);

// For messages: "rule 2 ('.*\.bias')". `index` counts from 0.
std::string NameRule(const v1::Layout& layout, int index);

}  // namespace weightlift
