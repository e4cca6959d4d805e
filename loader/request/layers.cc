#include "loader/request/layers.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

namespace weightlift {

bool HasUnevenLayers(const Manifest& manifest) {
  constexpr std::string_view kDigits = "0123456789";
  // A tensor's name before and after its layer's number.
  using Role = std::pair<std::string_view, std::string_view>;
  std::map<Role, const Dims*> shapes;
  std::map<std::string_view, std::set<Role>> layers;
  for (const StoredTensor& tensor : manifest.tensors()) {
    const std::string_view name = tensor.name;
    const size_t begin = name.find_first_of(kDigits);
    const size_t end = name.find_first_not_of(kDigits, begin);
    if (end == std::string_view::npos) continue;
    const Role role(name.substr(0, begin), name.substr(end));
    if (*shapes.try_emplace(role, &tensor.shape).first->second != tensor.shape) return true;
    layers[name.substr(0, end)].insert(role);
  }
  return std::ranges::any_of(layers, [&](const auto& one) {
    return std::ranges::any_of(layers, [&](const auto& other) {
      return one.second.size() < other.second.size() &&
             std::ranges::includes(other.second, one.second);
    });
  });
}

}  // namespace weightlift
