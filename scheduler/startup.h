#pragma once

#include <memory>

#include "checkpoint/description.h"
#include "scheduler/losses.h"
#include "scheduler/workload.h"

namespace lockstep {

// The content of the files that the job names and that only the scheduler's host needs to have.
struct JobFiles {
  void Serialize(Snapshot& snapshot) {
    snapshot(starting_weights, starting_weights_written_at, starting_description, model_text,
             resumed, metrics, changes);
  }

  StoredTensors starting_weights;
  int64_t starting_weights_written_at = 0;
  proto::Description starting_description;  // Empty if they have none.
  std::optional<std::string> model_text;
  std::optional<Checkpoint> resumed;
  std::string metrics;  // The text of metrics.jsonl, for a script that resumes from format 1.
  std::vector<std::string> changes;  // Of the flags, since that checkpoint.

  // Whether the values come from a checkpoint or from --init_from.
  bool has_weights() const {
    return !starting_weights.empty() || (resumed && !resumed->tensors.empty());
  }
};

// A job until all of its nodes are ready. Only their programs can tell what kind of job it is.
class Startup : public JobKind {
 public:
  // The references must outlive it.
  Startup(Context& context, Programs& programs, Losses& losses, JobFiles files)
      : context_(context), programs_(programs), losses_(losses), files_(std::move(files)) {}

  const JobFiles& files() const { return files_; }
  // Null while a node is not ready. It completes the job's flags with what the workers have found
  // or decided. What it returns must not outlive it.
  absl::StatusOr<std::unique_ptr<JobKind>> StartIfReady();

  // A job of the kind that it has last started, for a snapshot to be read into.
  std::unique_ptr<JobKind> Blank();

  bool may_have_ranks() const override { return true; }
  absl::StatusOr<bool> OnMessage(const Member& /*from*/, const proto::Control& /*message*/,
                                 const Bytes& /*payload*/) override {
    return false;
  }
  void OnGone(const Member& node, std::optional<std::string> account) override;
  absl::Status Advance() override;
  void AddToStatus(proto::JobStatus& status) const override;
  void Serialize(Snapshot& snapshot) override { snapshot(files_, workload_, started_); }

 private:
  absl::StatusOr<std::unique_ptr<JobKind>> StartTraining();
  std::unique_ptr<JobKind> MakeTraining(const Checkpoint& origin, std::vector<std::string> notes);
  void DescribeModel();
  absl::Status AdoptFlagsOfScript();

  Context& context_;
  Programs& programs_;
  Losses& losses_;
  JobFiles files_;
  Workload workload_;
  proto::Ready::Kind started_ = proto::Ready::NATIVE;
};

}  // namespace lockstep
