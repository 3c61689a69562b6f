#include "tools/launcher/folder_keeper.h"

#include "absl/base/thread_annotations.h"
#include "tools/launcher/invitation.h"

namespace lockstep {

struct FolderKeeper::State {
  // False once the keeper has gone.
  bool Wait() {
    std::unique_lock lock(mutex);
    return !changed.wait_for(lock, std::chrono::seconds(1), [&] { return output == nullptr; });
  }

  bool Warn() {  // Likewise.
    const std::scoped_lock lock(mutex);
    if (output == nullptr) return false;
    output->Say("warning: " + claim->folder() +
                    ", or its logs, were deleted while the job ran; what was there is lost unless "
                    "a mirror has it, and what comes now goes there again",
                Console::Stream::kError);
    return true;
  }

  void Run() {
    const std::string folder = claim->folder();
    while (Wait()) {
      if (!claim->Renew()) continue;
      PostInvitation(folder, invitation);
      if (!Warn()) WithdrawInvitation(folder);  // The job has ended meanwhile.
    }
  }

  const std::shared_ptr<RunFolderClaim> claim;
  const proto::Invitation invitation;
  JobOutput* output ABSL_GUARDED_BY(mutex);
  std::mutex mutex;
  std::condition_variable changed;
};

FolderKeeper::FolderKeeper(std::shared_ptr<RunFolderClaim> claim, proto::Invitation invitation,
                           JobOutput& output)
    : state_(std::make_shared<State>(std::move(claim), std::move(invitation), &output)) {
  thread_.Add([state = state_] { state->Run(); });
}

FolderKeeper::~FolderKeeper() {
  const std::scoped_lock lock(state_->mutex);
  state_->output = nullptr;
  state_->changed.notify_all();
}

}  // namespace lockstep
