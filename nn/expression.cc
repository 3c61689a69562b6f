#include "nn/expression.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace lockstep {
namespace {

std::string TakeName(std::string_view& text) {
  const auto in_name = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const std::string name(text.begin(), std::ranges::find_if_not(text, in_name));
  text.remove_prefix(name.size());
  return name;
}

// The next character that is no space, or 0 at the end.
char TakeSymbol(std::string_view& text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  if (text.empty()) return 0;
  const char symbol = text[0];
  text.remove_prefix(1);
  return symbol == 0 ? '?' : symbol;
}

absl::StatusOr<double> TakeFactor(std::string_view& text, const Variables& variables) {
  text = absl::StripLeadingAsciiWhitespace(text);
  if (!text.empty() && (absl::ascii_isalpha(text[0]) || text[0] == '_')) {
    const std::string name = TakeName(text);
    if (const auto variable = variables.find(name); variable != variables.end())
      return variable->second;
    const auto names = std::views::keys(variables);
    return BadInput("there is no variable ", Quoted(name),
                    Suggestion(name, std::vector(names.begin(), names.end())));
  }
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc())
    return BadInput("expected a number or a variable, found ", Quoted(text));
  text.remove_prefix(end - text.data());
  return value;
}

}  // namespace

absl::StatusOr<double> Evaluate(std::string_view expression, const Variables& variables) {
  double sum = 0;
  double product = 1;
  std::string_view rest = expression;
  for (char symbol = '*'; symbol != 0; symbol = TakeSymbol(rest)) {
    if (symbol == '+' || symbol == '-') {
      sum += std::exchange(product, symbol == '+' ? 1 : -1);
    } else if (symbol != '*' && symbol != '/') {
      return BadInput("in ", Quoted(expression), ": expected +, -, * or /, found ",
                      Quoted({&symbol, 1}));
    }
    ASSIGN_OR_RETURN(const double factor,
                     InContext("in " + Quoted(expression), TakeFactor(rest, variables)));
    product = symbol == '/' ? product / factor : product * factor;
  }
  if (!std::isfinite(sum + product)) return BadInput(Quoted(expression), " is not finite");
  return sum + product;
}

absl::StatusOr<std::pair<std::string, double>> EvaluateAssignment(std::string_view assignment,
                                                                  const Variables& variables) {
  std::string_view rest = absl::StripLeadingAsciiWhitespace(assignment);
  std::string name = TakeName(rest);
  if (name.empty() || TakeSymbol(rest) != '=')
    return BadInput("expected 'name = value', found ", Quoted(assignment));
  ASSIGN_OR_RETURN(const double value, Evaluate(absl::StripAsciiWhitespace(rest), variables));
  return std::pair(std::move(name), value);
}

}  // namespace lockstep
