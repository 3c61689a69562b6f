#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/membership.h"

namespace lockstep {

// A program's way to the servers of its keys: those of a job, or one in its own process.
class KeyLinks {
 public:
  // `type` is "local", a value of --kv_store, or empty for the launch's, or else "local".
  static absl::StatusOr<std::unique_ptr<KeyLinks>> Open(const std::string& type,
                                                        InterruptCheck is_interrupted);

  virtual ~KeyLinks() = default;

  const proto::Job& job() const { return job_; }
  int rank() const { return rank_; }
  int num_workers() const { return num_workers_; }
  // Where pushes wait. Servers that share their memory have mapped it.
  const Segment& arena() const { return arena_; }

  virtual int size() const = 0;
  virtual Bytes memory(int server) const = 0;
  virtual void Send(int server, const proto::Exchange& message, const Bytes& payload) = 0;
  virtual std::optional<Bytes> Receive(int server, proto::Exchange& message) = 0;
  // Returns when something may have arrived, or soon. Fails once the job has.
  virtual absl::Status Wait() = 0;
  virtual absl::Status Check() = 0;
  // For the scheduler's eyes.
  virtual void SetWaiting(bool /*is_waiting*/) {}
  virtual void NoteProgress() {}
  virtual absl::Status Leave() { return absl::OkStatus(); }

 protected:
  proto::Job job_;
  int rank_ = 0;
  int num_workers_ = 1;
  Segment arena_;
};

}  // namespace lockstep
