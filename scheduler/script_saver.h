#pragma once

#include "scheduler/checkpoint_clock.h"
#include "scheduler/relay.h"
#include "scheduler/server_group.h"

namespace lockstep {

// Writes what a script's leader gives, one at a time: a checkpoint, the model, or a file of
// job.save. The tables come from the servers meanwhile. The workers stand still until all bytes
// have been handed to the disk.
class ScriptSaver {
 public:
  // The references must outlive it. `tables` is the layout of the servers.
  ScriptSaver(Context& context, const Layout& tables, const ServerGroup& servers)
      : context_(context), tables_(tables), servers_(servers) {}

  CheckpointClock& clock() { return clock_; }
  const CheckpointClock& clock() const { return clock_; }
  bool is_streaming() const { return relay_.has_value(); }
  bool is_writing() const { return clock_.is_writing() || is_publishing_; }
  // The job is at this checkpoint, whose lasting files the next one may share.
  void GoBackTo(const proto::Manifest& manifest);

  // `route` has its purpose and its giver. `file` is the name in the run's folder, unless it is a
  // checkpoint.
  void Begin(Relay::Route route, proto::Manifest manifest, std::string file = "");
  // Returns whether the last byte has just been handed to the disk.
  absl::StatusOr<bool> Advance();
  absl::StatusOr<bool> OnMessage(const Member& from, const proto::Control& message,
                                 const Bytes& payload);
  void OnRead(const BytesRead& read) {
    if (relay_) relay_->OnRead(read);
  }
  void OnGone(const Member& node);
  // Fails if the model or a file could not be written.
  absl::Status OnSaved(const CheckpointWriter::Outcome& outcome);

  void RepeatLostWork();
  void Serialize(Snapshot& snapshot);

 private:
  Relay::Route ToTheDisk(Relay::Route route);
  absl::Status OnParcel(const proto::Parcel& parcel);
  void GiveUp();
  bool OnBlock(const proto::Block& block, const Bytes& payload);

  Context& context_;
  const Layout& tables_;
  const ServerGroup& servers_;
  CheckpointClock clock_{context_};
  proto::Manifest last_;  // The last checkpoint's.
  bool is_publishing_ = false;

  std::optional<Relay> relay_;
  proto::Manifest manifest_;
  std::string file_;
  proto::Cut cut_;
  BlockWindow window_;
  int64_t cut_before_ = 0;
};

}  // namespace lockstep
