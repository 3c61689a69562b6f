#pragma once

#include <map>
#include <optional>
#include <vector>

#include "proto/control.pb.h"
#include "proto/exchange.pb.h"
#include "server/round.h"
#include "server/store.h"

namespace lockstep {

// A server's decisions. It takes an event and the time, and says what to send; it has no socket,
// thread or clock. A message that makes no sense is counted and changes nothing.
class ServerCore {
 public:
  struct Effects {
    struct ToWorker {
      int worker = 0;
      proto::Exchange message;
      Bytes payload;
    };
    struct ToScheduler {
      proto::Control message;
      Bytes payload;
    };
    std::vector<ToWorker> to_workers;
    std::vector<ToScheduler> to_scheduler;
  };

  // `weights` is the writable view of `memory`: zeroed, and Store::ValuesNeeded long.
  ServerCore(const proto::Setup& setup, Layout layout, int rank, std::span<float> weights,
             Bytes memory);
  ServerCore(const ServerCore&) = delete;

  const Layout& layout() const { return layout_; }

  void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now,
                 Effects& effects);
  void OnPush(int worker, const proto::Exchange::Push& push, Bytes values, absl::Time now,
              Effects& effects);
  void OnPull(int worker, const proto::Exchange::Pull& pull, Effects& effects);

  // Reports of steps are held back so that fast steps do not each wake the scheduler.
  void FlushReports(Effects& effects);

  proto::Heartbeat Progress() const;

 private:
  struct Chunk {
    int64_t version = 0;
    std::optional<Round> round;  // Absent between plans.
    bool awaits_scale = false;
    double squared_norm = 0;
    std::map<int, proto::Exchange::Pull> pulls;  // By worker.
  };

  bool AcceptPlan(const proto::Plan& plan, absl::Time now, Effects& effects);
  bool Load(int id, const Bytes& values, Effects& effects);
  bool Fetch(int id, Effects& effects);
  bool ApplyScale(const proto::ClipScale& clip, absl::Time now, Effects& effects);
  void OpenRound(Chunk& chunk);
  void CompleteRound(int id, absl::Time now, Effects& effects);
  void SumForClipping(int id, Effects& effects);
  void Publish(int id, absl::Time now, Effects& effects);
  void SendWeights(int id, int worker, const proto::Exchange::Pull& pull, Effects& effects) const;
  void FailOnTensor(int id, int tensor, Effects& effects);

  const Layout layout_;
  const int num_workers_;
  const bool clips_norm_;
  const Bytes memory_;
  Store store_;
  std::map<int, Chunk> chunks_;

  proto::Plan plan_;
  std::shared_ptr<const StepFacts> newest_facts_;
  int open_rounds_ = 0;
  size_t awaiting_scale_ = 0;
  bool failed_ = false;

  proto::StepReport next_report_;
  proto::StepReports reports_;
  absl::Time last_step_time_;
  int64_t dropped_messages_ = 0;
};

}  // namespace lockstep
