// A manifest as it travels from the worker that scanned it to the coordinator and other workers.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"

namespace weightlift {

std::string EncodeManifest(const Manifest& manifest);

// A smaller form of the same, which is worth its time where many hosts are to get it.
std::string CompressManifest(std::string_view encoded);

// What EncodeManifest gave, from either form: `encoded` itself, or else `buffer`, which it fills.
absl::StatusOr<std::string_view> PlainManifest(std::string_view encoded, std::string& buffer);

// Takes either form. Validates as Manifest::Create does.
absl::StatusOr<Manifest> DecodeManifest(std::string_view encoded);

}  // namespace weightlift
