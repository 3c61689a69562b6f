#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "job/run_folder.h"
#include "net/uplink.h"

namespace lockstep {

// The launcher's part in replacing a scheduler: it holds the memory that schedulers keep their
// journal in, counts their restarts, and knows how long the next one may take.
class Succession {
 public:
  explicit Succession(int max_restarts);

  bool has_restart_left() const { return journal_.valid() && restarts_ < max_restarts_; }
  // From when a scheduler was found frozen or dead, until the next one has been heard.
  bool is_under_way() const { return deadline_.has_value(); }
  bool awaits_exit() const { return has_account_; }  // Of one that has been found frozen.

  // `why` is such as "it was killed by SIGKILL". For one process, the first reason counts. `link`
  // is null while no scheduler has listened, and until then there is no deadline here.
  void NoteLoss(std::string why, Uplink* link);
  // For the next scheduler's environment. `shown` counts the lines that earlier ones have printed.
  std::vector<std::string> Begin(const LogCount& shown);
  void OnHeard(Uplink& link);
  absl::Status CheckDeadline() const;

 private:
  const int max_restarts_;
  const Descriptor journal_;
  int restarts_ = 0;
  std::string why_;
  bool has_account_ = false;  // The next scheduler has not been told of `why_`.
  std::optional<absl::Time> deadline_;
  int64_t handshakes_ = 0;  // With the lost scheduler and earlier ones.
};

}  // namespace lockstep
