#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "data/loader.h"
#include "nn/executor.h"

namespace lockstep {

// Brings batches to a device. While one is computed, the next is on its way there and the one after
// that is being read.
class Feeder {
 public:
  // Gives the batches in the order in which they will be taken, and then nothing.
  using Requests = std::function<std::optional<Loader::Request>()>;

  // `graph` and `device` must outlive it.
  static absl::StatusOr<std::unique_ptr<Feeder>> Make(const Graph& graph, Device& device,
                                                      int64_t max_batch, int threads);

  // Drops what is left of the sequence before. `check` is as for Next.
  absl::Status Start(Requests requests, absl::FunctionRef<absl::Status()> check);

  // The batch may be used by the kernels that are queued until the next call. While it waits for
  // the data it calls `check` several times a second; an error from that ends the wait.
  absl::StatusOr<Executor::Batch> Next(absl::FunctionRef<absl::Status()> check);

  // The values of one of the graph's inputs in the last batch, if they are ids.
  const std::vector<int64_t>& IdsOf(int input) const { return ids_.at(input); }
  // If the loss weighs its terms: how many samples the last batch counts for.
  std::optional<double> counted() const { return counted_; }

 private:
  struct Slot {
    HostBuffer host;
    DeviceBuffer device;
    int64_t loading = 0;   // Samples in, or on their way into, the host's buffer.
    int64_t uploaded = 0;  // Samples in, or on their way into, the device's, and not yet taken.
    std::vector<Loader::Column> columns;
    // The input, if any, that travels as bytes in the uploaded batch, and its two buffers.
    std::optional<size_t> byte_input;
    HostBuffer host_bytes;
    DeviceBuffer device_bytes;
    Event arrived;
    Event used;
  };

  explicit Feeder(Device& device) : device_(device) {}

  void Load(int slot);
  void Upload(int slot);

  Device& device_;
  std::vector<int64_t> sample_values_;  // Of each input, and then of the keys.
  std::vector<int64_t> offsets_;        // Where each starts in a slot.
  std::array<Slot, 2> slots_;
  int next_ = 0;
  std::map<int, std::vector<int64_t>> ids_;
  std::optional<int> loss_weights_;  // The input that has them.
  std::optional<double> counted_;
  Requests requests_;
  std::unique_ptr<Loader> loader_;  // Last, since its threads write into the slots.
};

}  // namespace lockstep
