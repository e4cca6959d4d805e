// Checkpoints that are named by an address, such as "s3://bucket/prefix", and not by a path.
#pragma once

#include <string>
#include <string_view>

namespace weightlift {

// What comes before "://". Empty for a path.
std::string_view SchemeOf(std::string_view path);

inline bool IsAddress(std::string_view path) { return !SchemeOf(path).empty(); }

// `path` without a user and password, and without the query and fragment of a web address. Only
// this form may be shown, or sent to another process.
std::string WithoutSecrets(std::string_view path);

// "hf://org/name" for the Hub's long form, "hf://models/org/name". Any other path is unchanged.
std::string WithoutRepositoryType(std::string_view path);

}  // namespace weightlift
