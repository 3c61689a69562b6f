#pragma once

#include <map>
#include <optional>

#include "client/membership.h"
#include "client/slice_sums.h"

namespace lockstep {

// Lets a user's program follow the scheduler's plans, as lockstep.torch does. The script's loops
// cannot jump, so a pass that is not where the job stands is simply empty, and each epoch is the
// one that the job is in. That is how a program resumes, catches up and goes back.
//
// It belongs to one thread at a time.
class PassClient {
 public:
  struct Work {
    int64_t step = 0;
    int64_t index = 0;  // Of the step in its pass.
    int slice = 0;
    uint64_t seed = 0;
    std::vector<int64_t> samples;  // Empty in a stream.
  };

  // `homes` has, for each tensor but metrics and tables, where the program keeps its values.
  static absl::StatusOr<std::unique_ptr<PassClient>> Join(proto::Ready ready,
                                                          std::vector<float*> homes,
                                                          InterruptCheck is_interrupted);

  const proto::Welcome& welcome() const { return membership_->welcome(); }
  const proto::Job& job() const { return job_; }
  const Layout& layout() const { return layout_; }
  const proto::Position& position() const { return position_; }
  uint32_t generation() const { return plan_.generation(); }
  // Rises whenever the homes have been written.
  int64_t loads() const { return loads_; }
  void SetHomes(std::vector<float*> homes) { homes_ = std::move(homes); }

  // Ends the epoch that is open. Returns the one that the job is in, or -1 from `limit` on.
  absl::StatusOr<int> NextEpoch(int limit);
  // For a script that has broken out of a loop.
  absl::Status LeavePass();
  absl::Status LeaveEpochs();
  absl::Status Leave();

  void BeginPass(proto::PassRequest request);
  // Ends the slice before, and puts the next one's weights into the homes. After the last it waits
  // for the pass to end, and puts the job's weights there.
  absl::StatusOr<std::optional<Work>> Next();
  // What Next will give after `work`, unless the plan changes.
  std::optional<Work> After(const Work& work) const;

  // For the slice in hand. Tensors count as in the layout.
  void SetSamples(int64_t samples);  // In a stream, where 0 means that it has ended.
  void SetOptimizers(std::vector<proto::Optimizer> optimizers, std::vector<int> groups);
  void Record(const proto::Metric& metric);
  // The mean over the slice's samples.
  absl::Status WriteGradient(int tensor, const float* values);
  void EndBackward(float loss);
  absl::Status PullRows(int table, std::span<const int64_t> ids, std::span<float> rows);
  void PushRows(int table, std::span<const int64_t> ids, std::span<const float> gradients);

 private:
  struct Validation {
    int64_t next_index = 0;  // -1 once a stream has ended.
    proto::ValidationReport report;
  };

  void SendStartingValues();
  absl::Status Follow(const proto::Control& instruction);

  // Repeats `attempt`, with the instructions taken, for as long as new ones cut it short.
  absl::Status Persist(absl::FunctionRef<absl::StatusOr<bool>()> attempt);
  absl::Status RunEmptyPass(proto::PassRequest::Kind kind);
  absl::Status LoadWeights(int64_t version);
  absl::Status CatchUp();
  absl::StatusOr<bool> TakeWork();
  absl::StatusOr<bool> TakeValidationWork();
  Work WorkAt(int64_t index, int slice) const;
  void RestoreStatistics();
  void EndSlice();
  bool is_training() const { return work_ && !plan_.validation(); }

  std::unique_ptr<Membership> membership_;
  Layout layout_;
  std::vector<float*> homes_;
  proto::Job job_;
  std::unique_ptr<Client> client_;
  bool is_connected_ = false;
  proto::Position position_;  // The job's. Without a generation it is not known.
  proto::Plan plan_;          // Likewise.

  int epoch_ = 0;  // The script's.
  int pass_ = 0;
  bool is_in_epochs_ = false;
  std::map<int, int> first_passes_;  // By epoch: the passes that the script made before its loop.
  proto::PassRequest request_;

  int64_t version_ = -1;  // In the homes.
  bool is_version_exact_ = false;
  int64_t loads_ = 0;
  std::vector<float> statistics_;  // Of that version.
  int64_t next_index_ = 0;
  std::optional<SliceSums> sums_;
  int next_leaf_ = 0;
  std::map<int, Validation> validations_;  // By slice.
  std::optional<Work> work_;
  int64_t samples_ = 0;
  std::vector<proto::Metric> recorded_;
  bool has_loss_ = false;
  bool is_void_ = false;  // A new plan has cut the slice short.
};

}  // namespace lockstep
