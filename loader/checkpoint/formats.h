// Recognises what people have in place of safetensors, so that a refusal can name the cure.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace weightlift {

// How many bytes of a file's start ExplainContent looks at.
inline constexpr size_t kSniffBytes = 512;

// "it is WHAT; CURE", if `start` begins a known kind of file other than safetensors or JSON. Some
// signatures are short, so ask only about a file that has failed to be what it should.
std::optional<std::string> ExplainContent(std::string_view start, bool remote);

// A file's start for a message, as " ('TEXT')". Empty for a `remote` file: a redirect may have
// brought a reply that is not meant for whoever reads the error.
std::string QuoteStart(std::string_view start, bool remote);

// "WHAT; CURE", if a file or folder of this name belongs to weights of another format.
std::optional<std::string> ExplainName(std::string_view name);

}  // namespace weightlift
