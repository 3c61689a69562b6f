#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/gpu_backend.h"
#include "proto/job.pb.h"

namespace lockstep {

// What this process computes on, as --device and --gpus ask and the host allows.
class Hardware {
 public:
  // If GPUs are demanded and cannot be had, the error says which part is missing.
  static absl::StatusOr<Hardware> Find(const proto::Job& job);

  // All that the process sees. Empty if it computes on the CPU.
  const std::vector<Gpu>& gpus() const { return gpus_; }
  std::string Description() const;
  // For --device=auto: what was chosen, and why.
  const std::string& reason() const { return reason_; }

  // One device for each of `gpus`, or the CPU if there are none to be had.
  absl::StatusOr<std::vector<std::unique_ptr<Device>>> Open(const proto::Job& job,
                                                            std::span<const int> gpus) const;

  // For a command that uses one device: the first of --gpus, or else the first GPU.
  absl::StatusOr<std::unique_ptr<Device>> OpenOne(const proto::Job& job) const;

 private:
  GpuBackend* backend_ = nullptr;
  std::vector<Gpu> gpus_;
  std::string reason_;
};

}  // namespace lockstep
