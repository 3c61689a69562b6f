#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "base/status.h"

namespace lockstep {

// The value, or the end of the test program with the error.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) ADD_FAILURE() << result.status();
  return std::move(result).value();
}

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// A mistake of the user's, whose message holds `words`.
MATCHER_P(IsBadInput, words, "") {  // NOLINT
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return ExitStatusFor(status) == kExitBadInput &&
         std::string(status.message()).find(words) != std::string::npos;
}

}  // namespace lockstep

#define ASSERT_OK(expression) ASSERT_EQ(::lockstep::StatusOf(expression), absl::OkStatus())
