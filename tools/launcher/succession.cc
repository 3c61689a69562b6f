#include "tools/launcher/succession.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"

namespace lockstep {

Succession::Succession(int max_restarts)
    : max_restarts_(max_restarts), journal_(memfd_create("lockstep-journal", MFD_CLOEXEC)) {}

void Succession::NoteLoss(std::string why, Uplink* link) {
  if (!std::exchange(has_account_, true)) why_ = std::move(why);
  if (link == nullptr) return;
  deadline_ = MonotonicNow() + kTimeForTakeover;
  handshakes_ = link->socket().counts().handshakes;
}

std::vector<std::string> Succession::Begin(const LogCount& shown) {
  std::string loss;
  if (std::exchange(has_account_, false))
    loss = absl::StrCat("was lost (", why_, ") and is restarted (", ++restarts_, " of ",
                        max_restarts_, ")");
  return {absl::StrCat("LOCKSTEP_JOURNAL=/proc/", getpid(), "/fd/", journal_.get()),
          "LOCKSTEP_SCHEDULER_LOSS=" + loss, absl::StrCat("LOCKSTEP_NOTES_SHOWN=", shown.notes),
          absl::StrCat("LOCKSTEP_PROBLEMS_SHOWN=", shown.problems)};
}

void Succession::OnHeard(Uplink& link) {
  if (deadline_ && link.socket().counts().handshakes > handshakes_) deadline_.reset();
}

absl::Status Succession::CheckDeadline() const {
  if (!deadline_ || MonotonicNow() < *deadline_) return absl::OkStatus();
  return Failure("the scheduler was lost (", why_, "), and no other has taken over within ",
                 DurationText(kTimeForTakeover));
}

}  // namespace lockstep
