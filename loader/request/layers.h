#pragma once

#include "loader/checkpoint/manifest.h"

namespace weightlift {

// Whether some numbered layer has only part of another's tensors, or one of them in another shape.
// A family's config vouches for the weights that it splits, and this for the rest.
bool HasUnevenLayers(const Manifest& manifest);

}  // namespace weightlift
