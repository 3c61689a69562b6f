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
  using Warn = decltype(GpuOptions::warn);

  // Sets the variable without which cuDNN's LSTM and GRU do not give the same bits twice. Call it
  // before the process has a second thread.
  static void PrepareProcess();

  // If GPUs are demanded and cannot be had, the error says which part is missing. It also fails if
  // the hardware lacks --dtype=bfloat16.
  static absl::StatusOr<Hardware> Find(const proto::Job& job);

  // All that the process sees. Empty if it computes on the CPU.
  const std::vector<Gpu>& gpus() const { return gpus_; }
  std::string Description(const proto::Job& job) const;
  // For --device=auto: what was chosen, and why.
  const std::string& reason() const { return reason_; }
  // For the log: where the libraries were found, and whether --dtype suits the hardware.
  std::vector<std::string> Notes(const proto::Job& job) const;

  // One device for each of `gpus`, or the CPU if there are none to be had. Of several GPUs,
  // each gets a thread of its own.
  absl::StatusOr<std::vector<std::unique_ptr<Device>>> Open(const proto::Job& job,
                                                            std::span<const int> gpus,
                                                            const Warn& warn) const;

  // For a command that uses one device: the first of --gpus, or else the first GPU.
  absl::StatusOr<std::unique_ptr<Device>> OpenOne(const proto::Job& job,
                                                  const Warn& warn = PrintWarning) const;
  static void PrintWarning(const std::string& text);  // To standard error.

 private:
  static absl::StatusOr<Hardware> Choose(const proto::Job& job);
  absl::Status CheckHasBfloat16(const proto::Job& job) const;

  GpuBackend* backend_ = nullptr;
  std::vector<Gpu> gpus_;
  std::string reason_;
};

}  // namespace lockstep
