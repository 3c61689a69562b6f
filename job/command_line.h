// Reads a command line into gflags.
//
// gflags' own parser exits with status 1, knows no `--switch 1`, and moves a user program's
// arguments around, so only its registry and its value parsers are used.

#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace lockstep {

struct CommandLine {
  std::vector<std::string> flags;  // Each as "--name=value", with flag files expanded.
  std::vector<std::string> rest;   // The words that are no flags, and all after "--".
  bool help = false;
};

// Sets the flags that `words` name. Accepts `--a_b=1`, `--a-b 1`, `-a_b 1`, `--switch`,
// `--noswitch`, `--switch 0`, `-n4` and `--flagfile=FILE`. The last value of a flag wins.
// `known` are the flags that the command takes.
absl::StatusOr<CommandLine> ParseCommandLine(std::span<const std::string> words,
                                             const std::vector<std::string>& known,
                                             bool stop_at_first_word = false);

// Every value that `line` gives the flag `name`, for flags that may be repeated.
std::vector<std::string> AllValues(const CommandLine& line, std::string_view name);

// Whether `line` has --resume=auto, which leaves the flag itself as it was.
bool ResumesIfPossible(const CommandLine& line);

bool WasGiven(const std::string& flag);

// The names of the flags that the source file `path` defines.
std::vector<std::string> FlagsOfFile(std::string_view path);

// `meanings` replace the descriptions of the flags that they name.
std::string FlagHelp(const std::vector<std::string>& names,
                     const std::map<std::string, std::string>& meanings = {});

}  // namespace lockstep
