#include "job/command_line.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/text.h"
#include "job/refused_flags.h"

namespace lockstep {
namespace {

using FlagInfo = gflags::CommandLineFlagInfo;

constexpr size_t kFlagFileLimitBytes = 1 << 20;
constexpr int kFlagFileDepthLimit = 8;
constexpr int kFlagFileCountLimit = 100;

std::string CanonicalName(std::string_view typed) {
  static const std::map<std::string, std::string> kAliases = {
      {"n", "num_workers"}, {"s", "num_servers"},   {"H", "hostfile"},      {"h", "help"},
      {"momentum", "mom"},  {"weight_decay", "wd"}, {"learning_rate", "lr"}};
  const std::string name = absl::StrReplaceAll(typed, {{"-", "_"}});
  const auto alias = kAliases.find(name);
  return alias != kAliases.end() ? alias->second : name;
}

std::string Expectation(const FlagInfo& flag) {
  if (flag.type == "bool") return flag.name == "resume" ? "true, false or auto" : "true or false";
  if (flag.type == "double") return "a number";
  if (flag.type == "uint64") return "a whole number of 0 or more";
  return flag.type == "int32" ? "a whole number below 2147483648" : "a whole number";
}

bool IsAuto(const FlagInfo& flag, std::string_view word) {
  return flag.name == "resume" && word == "auto";
}

bool IsValueOfSwitch(const FlagInfo& flag, std::string_view word) {
  bool ignored = false;
  return IsAuto(flag, word) || absl::SimpleAtob(word, &ignored);
}

std::string_view WithoutQuotes(std::string_view value) {
  const bool quoted = value.size() >= 2 && value.front() == value.back() &&
                      (value.front() == '"' || value.front() == '\'');
  return quoted ? value.substr(1, value.size() - 2) : value;
}

// The words of a flag file's line: "--name=value" or "--name value", and then perhaps a comment.
std::vector<std::string> WordsOfLine(std::string_view line) {
  const size_t name_end = std::min(line.find_first_of("= \t"), line.size());
  std::string_view value = absl::StripLeadingAsciiWhitespace(line.substr(name_end));
  const bool has_equals = absl::ConsumePrefix(&value, "=");
  if (!has_equals && value.starts_with('#')) value = "";
  const std::string_view bare = absl::StripLeadingAsciiWhitespace(value);
  const size_t quote_end =
      bare.starts_with('"') || bare.starts_with('\'') ? bare.find(bare[0], 1) : 0;
  const size_t from =
      quote_end == std::string_view::npos ? 0 : quote_end + value.size() - bare.size();
  value = absl::StripAsciiWhitespace(
      value.substr(0, std::min(value.find(" #", from), value.find("\t#", from))));
  if (!has_equals && value.empty()) return {std::string(line.substr(0, name_end))};
  return {absl::StrCat(line.substr(0, name_end), "=", WithoutQuotes(value))};
}

class Parser {
 public:
  Parser(const std::vector<std::string>& known, bool stop_at_first_word)
      : stop_at_first_word_(stop_at_first_word) {
    for (const std::string& name : known)
      flags_.push_back(gflags::GetCommandLineFlagInfoOrDie(name.c_str()));
  }

  // Returns the words that are no flags.
  absl::StatusOr<std::vector<std::string>> Parse(std::span<const std::string> words, int depth) {
    std::vector<std::string> rest;
    while (!words.empty() && words[0] != "--") {
      // A dash that an editor has prettified would otherwise start a user's program.
      if (words[0].starts_with("\xE2\x80\x93") || words[0].starts_with("\xE2\x80\x94")) {
        return BadInput(Quoted(words[0]), " starts with a typographic dash; type two hyphens");
      }
      if (words[0].size() > 1 && words[0][0] == '-') {
        RETURN_IF_ERROR(ParseFlag(words, depth));
        continue;
      }
      if (stop_at_first_word_) return std::vector(words.begin(), words.end());
      rest.push_back(words[0]);
      words = words.subspan(1);
    }
    if (!words.empty()) rest.insert(rest.end(), words.begin() + 1, words.end());
    return rest;
  }

  CommandLine line;

 private:
  const FlagInfo* Find(std::string_view name) const {
    const auto flag = std::ranges::find(flags_, name, &FlagInfo::name);
    return flag == flags_.end() ? nullptr : &*flag;
  }

  absl::Status Unknown(std::string_view typed, const std::string& name) const {
    if (const std::string_view reason = WhyFlagIsRefused(name); !reason.empty()) {
      return BadInput("--", name, " is not supported: ", reason);
    }
    if (FlagInfo other;
        gflags::GetCommandLineFlagInfo(name.c_str(), &other) && !other.filename.starts_with('/')) {
      return BadInput("--", name,
                      " does not apply to this command; --help lists the flags that do");
    }
    std::vector<std::string> names = {"flagfile", "help"};
    for (const FlagInfo& flag : flags_) names.push_back(flag.name);
    const std::string closest = ClosestWord(name, names);
    return BadInput(
        "unknown flag ", Printable(typed.substr(0, 100)),
        closest.empty() ? "; --help lists the flags" : "; did you mean --" + closest + "?");
  }

  // Consumes a flag, and its value if that is the next word.
  absl::Status ParseFlag(std::span<const std::string>& words, int depth) {
    const std::string_view word = words[0];
    words = words.subspan(1);
    std::string_view typed = word.substr(0, word.find('='));
    std::optional<std::string> value;
    if (typed.size() < word.size()) {
      value = word.substr(typed.size() + 1);
    } else if (word.size() > 2 && (word[1] == 'n' || word[1] == 's') &&
               absl::ascii_isdigit(word[2])) {
      typed = word.substr(0, 2);
      value = word.substr(2);
    }
    const std::string name = CanonicalName(typed.substr(typed.starts_with("--") ? 2 : 1));
    if (name == "help") {
      line.help = true;
      return absl::OkStatus();
    }
    const FlagInfo* flag = Find(name);
    if (flag == nullptr && !value && name.starts_with("no")) {
      const FlagInfo* negated = Find(absl::StripPrefix(name.substr(2), "_"));
      if (negated != nullptr && negated->type == "bool") return Set(*negated, "false");
    }
    if (flag == nullptr && name != "flagfile") return Unknown(typed, name);
    if (!value) {
      const bool is_switch = flag != nullptr && flag->type == "bool";
      if (!words.empty() &&
          (is_switch ? IsValueOfSwitch(*flag, words[0]) : !words[0].starts_with("--"))) {
        value = words[0];
        words = words.subspan(1);
      } else if (is_switch) {
        value = "true";
      } else {
        return BadInput(typed, " needs a value");
      }
    }
    return flag == nullptr ? ParseFile(*value, depth + 1) : Set(*flag, *value);
  }

  absl::Status Set(const FlagInfo& flag, const std::string& value) {
    if (value.find('\0') != std::string::npos ||
        (!IsAuto(flag, value) &&
         gflags::SetCommandLineOption(flag.name.c_str(), value.c_str()).empty())) {
      return BadInput("--", flag.name, " must be ", Expectation(flag), ", not ", Quoted(value));
    }
    line.flags.push_back(absl::StrCat("--", flag.name, "=", value));
    return absl::OkStatus();
  }

  absl::Status ParseFile(const std::string& path, int depth) {
    if (depth > kFlagFileDepthLimit || ++files_ > kFlagFileCountLimit) {
      return BadInput("too many flag files include one another; does ", path, " include itself?");
    }
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kFlagFileLimitBytes));
    const std::string text = NormalizeText(bytes);
    int number = 0;
    for (std::string_view text_line : absl::StrSplit(text, '\n')) {
      ++number;
      text_line = absl::StripAsciiWhitespace(text_line);
      if (text_line.empty() || text_line.starts_with('#')) continue;
      const absl::StatusOr<std::vector<std::string>> rest = Parse(WordsOfLine(text_line), depth);
      absl::Status status = rest.status();
      if (rest.ok() && !rest->empty()) {
        status = BadInput("expected a flag such as --lr=0.1, found ", Quoted(text_line));
      }
      // The innermost file is the one to open in an editor.
      if (!status.ok() && std::exchange(located_, true)) return status;
      RETURN_IF_ERROR(InContext(absl::StrCat(path, " line ", number), status));
    }
    return absl::OkStatus();
  }

  const bool stop_at_first_word_;
  std::vector<FlagInfo> flags_;
  int files_ = 0;
  bool located_ = false;
};

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(std::span<const std::string> words,
                                             const std::vector<std::string>& known,
                                             bool stop_at_first_word) {
  Parser parser(known, stop_at_first_word);
  ASSIGN_OR_RETURN(parser.line.rest, parser.Parse(words, 0));
  return std::move(parser.line);
}

std::vector<std::string> AllValues(const CommandLine& line, std::string_view name) {
  const std::string prefix = absl::StrCat("--", name, "=");
  std::vector<std::string> values;
  for (const std::string& flag : line.flags) {
    if (flag.starts_with(prefix)) values.push_back(flag.substr(prefix.size()));
  }
  return values;
}

bool ResumesIfPossible(const CommandLine& line) {
  const std::vector<std::string> values = AllValues(line, "resume");
  return !values.empty() && values.back() == "auto";
}

bool WasGiven(const std::string& flag) {
  return !gflags::GetCommandLineFlagInfoOrDie(flag.c_str()).is_default;
}

std::vector<std::string> FlagsOfFile(std::string_view path) {
  std::vector<FlagInfo> flags;
  gflags::GetAllFlags(&flags);
  std::vector<std::string> names;
  for (const FlagInfo& flag : flags) {
    if (flag.filename == path) names.push_back(flag.name);
  }
  return names;
}

std::string FlagHelp(const std::vector<std::string>& names,
                     const std::map<std::string, std::string>& meanings) {
  constexpr size_t kColumns = 100;
  std::string help;
  for (const std::string& name : names) {
    const FlagInfo flag = gflags::GetCommandLineFlagInfoOrDie(name.c_str());
    double number = 0;
    const bool is_real = flag.type == "double" && absl::SimpleAtod(flag.default_value, &number);
    absl::StrAppend(&help, "  --", name, "=", is_real ? NumberText(number) : flag.default_value);
    size_t column = kColumns;
    const std::string& meaning = meanings.contains(name) ? meanings.at(name) : flag.description;
    for (const std::string_view word : absl::StrSplit(meaning, ' ')) {
      if (column + word.size() >= kColumns) {
        help += "\n     ";
        column = 5;
      }
      absl::StrAppend(&help, " ", word);
      column += word.size() + 1;
    }
    help += '\n';
  }
  return help;
}

}  // namespace lockstep
