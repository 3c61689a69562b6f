// Text that people write, and text that they read.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace lockstep {

// A text file's bytes as UTF-8 with "\n" line ends: drops a byte order mark, converts UTF-16 and
// CRLF or CR, and turns no-break spaces into spaces. Other bytes stay as they are.
std::string NormalizeText(std::string_view bytes);

// `text` with control characters written as escapes, so that it stays one harmless line of a log.
std::string Printable(std::string_view text);

// 'text' for a message, cut short if it is long.
std::string Quoted(std::string_view text);

// `word` as a POSIX shell must be given it to read it back unchanged.
std::string ShellQuoted(std::string_view word);
std::string ShellCommand(std::span<const std::string> words);

// "1 worker", "2 workers"
std::string Count(int64_t count, std::string_view noun);

// "0.4 s", "12 s", "3 min 20 s", "2 h 5 min"
std::string DurationText(absl::Duration duration);

// "512 B", "117 kB", "1.5 GB"
std::string BytesText(int64_t bytes);

// The shortest decimal that reads back as `value`. Counts get no exponent.
std::string NumberText(double value);

// Named numbers, whose names need no escaping, and the same as a JSON object on one line.
using Figures = std::vector<std::pair<std::string, double>>;
std::string FiguresJson(const Figures& figures);

// The candidate that `typed` is most likely a slip for, or "" if none is close.
std::string ClosestWord(std::string_view typed, std::span<const std::string> candidates);

// "; did you mean 'x'?" for the closest candidate, or else a list of them.
std::string Suggestion(std::string_view typed, std::span<const std::string> candidates);

}  // namespace lockstep
