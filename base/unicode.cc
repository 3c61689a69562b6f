#include "base/unicode.h"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

namespace lockstep {

std::optional<std::string> FoldedText(std::string_view text) {
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are bits.
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_COMPAT |
                                                      UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  uint8_t* folded = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                                 &folded, options);
  const std::unique_ptr<uint8_t, decltype(&std::free)> owner(folded, &std::free);
  if (size < 0) return std::nullopt;
  return std::string(folded, folded + size);
}

}  // namespace lockstep
