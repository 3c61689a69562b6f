#pragma once

#include "job/environment.h"
#include "net/uplink.h"
#include "protocol/outcome.h"

namespace lockstep {

// How servers and workers join a job, and how they leave it.

// A node's two connections to the scheduler, as one. The second is for cargo (protocol/cargo.h),
// and is made when the scheduler names its port. It belongs to one thread.
class SchedulerLink {
 public:
  // `network` must outlive it.
  static absl::StatusOr<SchedulerLink> Connect(Network& network, const NodeOptions& options);

  // Returns false if the queue is full.
  bool Send(proto::Control message, const Bytes& payload = {});
  // The payload of the next message, or nothing.
  std::optional<Bytes> Receive(proto::Control& message);
  // As Uplink::Check. If only the second connection is closed, it reports that to the scheduler.
  absl::Status Check();

  Uplink& uplink() { return uplink_; }
  std::vector<Socket*> Sockets();  // To wait on.

 private:
  SchedulerLink(Network& network, Uplink uplink) : network_(network), uplink_(std::move(uplink)) {}

  void ConnectCargo(const proto::CargoPort& where);
  void ReportFailure(const absl::Status& status);

  Network& network_;
  Uplink uplink_;
  std::optional<Socket> cargo_;
  absl::Time cargo_begun_at_;
};

// The first message to send.
proto::Control Registration(proto::Role role, const NodeOptions& options);

// Logs why the scheduler stopped this node, if it was no success, and returns the exit status.
int ExitStatusAfter(const proto::Outcome& stop, const NodeOptions& options);

}  // namespace lockstep
