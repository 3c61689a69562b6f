#include "base/status.h"

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/text.h"

namespace lockstep {

absl::Status SystemFailure(std::string_view what) {
  return Failure(what, ": ", std::generic_category().message(errno));
}

absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

int ExitStatusFor(const absl::Status& status) {
  if (status.ok()) return 0;
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailed;
}

int ReportAndExitStatus(const absl::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "error: %s\n", Printable(status.message()).c_str());
  return ExitStatusFor(status);
}

}  // namespace lockstep
