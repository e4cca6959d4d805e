// The ways into weightlift that `./run fuzz` tries.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace weightlift {

// One entry point to fuzz, and its seed inputs.
struct FuzzTarget {
  std::string_view name;
  // Gives any bytes to the product and returns its verdict. CHECKs that what is accepted is sound.
  absl::Status (*take)(std::string_view input);
  // Returns the seed inputs. `take` accepts all of them.
  std::vector<std::string> (*seeds)();
};

// Each says in its own file how it reads an input.
FuzzTarget HeaderTarget();
FuzzTarget IndexTarget();
FuzzTarget ConfigTarget();
FuzzTarget LayoutTarget();
FuzzTarget ExchangeTarget();
FuzzTarget AttachTarget();

std::span<const FuzzTarget> FuzzTargets();

// `take`, and a CHECK that an error has a message in plain text.
absl::Status Feed(const FuzzTarget& target, std::string_view input);

void CheckPlainText(std::string_view message);

}  // namespace weightlift
