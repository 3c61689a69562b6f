// Errors. A message is one sentence that a user can act on; the code decides the exit status.

#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace lockstep {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitBadInput = 2;

// A mistake in the user's flags or files.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Anything else that went wrong.
template <typename... Parts>
absl::Status Failure(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}

// A Failure whose message is "`what`: " and the description of errno.
absl::Status SystemFailure(std::string_view what);

// Puts "`context`: " in front of an error's message.
absl::Status InContext(std::string_view context, const absl::Status& status);

template <typename T>
absl::StatusOr<T> InContext(std::string_view context, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return InContext(context, result.status());
}

int ExitStatusFor(const absl::Status& status);

// Prints an error as the program's last line, and returns the exit status.
int ReportAndExitStatus(const absl::Status& status);

}  // namespace lockstep

#define RETURN_IF_ERROR(expression)                                           \
  do {                                                                        \
    if (absl::Status lockstep_status = (expression); !lockstep_status.ok()) { \
      return lockstep_status;                                                 \
    }                                                                         \
  } while (false)

#define LOCKSTEP_PASTE_EXPANDED(a, b) a##b
#define LOCKSTEP_PASTE(a, b) LOCKSTEP_PASTE_EXPANDED(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOCKSTEP_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, ...) \
  LOCKSTEP_ASSIGN_OR_RETURN(LOCKSTEP_PASTE(lockstep_result_, __COUNTER__), target, __VA_ARGS__)
