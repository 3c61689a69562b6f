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

  void Run() {
    const std::string folder = claim->folder();
    while (Wait()) {
      if (!claim->WasDeleted()) continue;
      absl::StatusOr<RunFolderClaim> again = RunFolderClaim::Make(folder, /*resume=*/true);
      if (!again.ok()) continue;
      *claim = *std::move(again);
      claim->NoteOwner();
      PostInvitation(folder, invitation);
      const std::scoped_lock lock(mutex);
      if (output == nullptr) return;
      output->Say("warning: " + folder +
                      ", or its logs, were deleted while the job ran; what it writes from now on "
                      "goes there again",
                  Console::Stream::kError);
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
