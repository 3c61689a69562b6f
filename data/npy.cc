#include "data/npy.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// The header is a Python dict. This gives the text from the value of `key` on.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == std::string_view::npos
             ? ""
             : absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

absl::StatusOr<ElementType> ParseType(std::string_view value) {
  if (value.starts_with('['))
    return BadInput("it is a structured array; save each field as an array of its own");
  const std::string_view code =
      value.empty() ? value : value.substr(1, value.find(value[0], 1) - 1);
  ElementType type = {.big_endian = code.starts_with('>')};
  if (code.size() == 3 && absl::StrContains("<>|=", code[0]) &&
      absl::StrContains("1248", code[2])) {
    type.bytes = code[2] - '0';
    type.kind = code[1] == 'f'   ? ElementType::kFloat
                : code[1] == 'u' ? ElementType::kUnsigned
                                 : ElementType::kSigned;
    if (absl::StrContains("iub", code[1]) || (code[1] == 'f' && type.bytes > 1)) return type;
  }
  if (absl::StrContains(code, 'O'))
    return BadInput("it holds Python objects, as arrays of unequal length do; expected numbers");
  return BadInput("its type is ", Quoted(code), "; expected whole or real numbers");
}

absl::StatusOr<Shape> ParseShape(std::string_view value) {
  if (!absl::ConsumePrefix(&value, "(") || !absl::StrContains(value, ')'))
    return BadInput("its header has no shape");
  Shape shape;
  for (const std::string_view size :
       absl::StrSplit(value.substr(0, value.find(')')), ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers with an L.
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &shape.emplace_back()))
      return BadInput("its header has the size ", Quoted(size));
  }
  return shape;
}

}  // namespace

absl::StatusOr<Array> ParseNpy(const Bytes& file) {
  constexpr size_t kHeaderLimitBytes = 1 << 20;
  if (!file.view().starts_with(kMagic)) return BadInput("this is not a .npy file");
  if (file.size() < 12) return BadInput("the file is truncated: it ends within its header");
  const int version = static_cast<uint8_t>(file.data()[6]);
  if (version < 1 || version > 3)
    return BadInput("it has version ", version, " of the format; expected 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  const size_t length = version == 1 ? LoadUnaligned<uint16_t>(file.data() + 8)
                                     : LoadUnaligned<uint32_t>(file.data() + 8);
  if (length > kHeaderLimitBytes)
    return BadInput("its header of ", length, " bytes is past the limit of ", kHeaderLimitBytes);
  if (start + length > file.size())
    return BadInput("the file is truncated: it ends within its header");
  const std::string_view header = file.view().substr(start, length);
  ASSIGN_OR_RETURN(const ElementType type, ParseType(ValueOf(header, "descr")));
  ASSIGN_OR_RETURN(Shape shape, ParseShape(ValueOf(header, "shape")));
  return Array::Of(std::move(shape), type, file.Part(start + length),
                   ValueOf(header, "fortran_order").starts_with("True"));
}

std::string NpyHeader(const Shape& shape) {
  constexpr int64_t kPreambleBytes = 10;
  std::string dict = absl::StrCat("{'descr': '<f4', 'fortran_order': False, 'shape': (",
                                  absl::StrJoin(shape, ", "), ",), }");
  dict.resize(RoundUp(kPreambleBytes + std::ssize(dict) + 1, 64) - kPreambleBytes - 1, ' ');
  const auto length = static_cast<uint16_t>(dict.size() + 1);
  return absl::StrCat(kMagic, std::string_view("\1\0", 2), BytesOf(length), dict, "\n");
}

}  // namespace lockstep
