#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Equal for texts that differ only in case, or in how accents and ligatures are encoded. Nothing if
// `text` is not UTF-8.
std::optional<std::string> FoldedText(std::string_view text);

}  // namespace lockstep
