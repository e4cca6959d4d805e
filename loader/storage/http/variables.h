#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace weightlift {

// A copy of the environment, which any thread may read while another changes the original.
class Variables {
 public:
  using Map = std::map<std::string, std::string, std::less<>>;

  explicit Variables(Map all) : all_(std::move(all)) {}
  static Variables OfThisProcess();

  // Empty if the variable is not set.
  std::string operator[](std::string_view name) const;
  // The first value that is not empty.
  std::string First(std::initializer_list<std::string_view> names) const;
  // Whether the value is 1, true, yes or on, in any case.
  bool IsTrue(std::string_view name) const;

  // `path` with the home folder in place of a leading "~/".
  std::string Expand(std::string_view path) const;

  const Map& all() const { return all_; }

 private:
  Map all_;
};

}  // namespace weightlift
