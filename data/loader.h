#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "data/dataset.h"

namespace lockstep {

// Reads batches ahead on its own threads, into a fixed number of slots that the caller provides.
// One thread calls its methods.
class Loader {
 public:
  // A field of the data set that the model takes.
  struct Column {
    int field = 0;
    int64_t values = 0;       // Of one sample.
    int64_t index_limit = 0;  // If positive, the values are stored as int32, and lie below this.
    std::optional<PixelScaling> byte_scaling;  // The field's, if it may be read as bytes.
    std::optional<double> ignored;  // An index that may lie past the limit, and then becomes 0.
    std::function<float(double)> weigh;  // If set, it gets what this makes of each stored number.
    // If set, it gets (number - mean) / deviation, with these taken in turn.
    std::vector<double> mean;
    std::vector<double> deviation;
  };

  struct Slot {
    std::vector<float*> columns;  // Each [samples, values].
    float* keys = nullptr;        // For each sample, the uint64 key of its Random.
    uint8_t* bytes = nullptr;     // Takes the place of one column in a batch that comes as bytes.
  };

  struct Request {
    const Dataset* dataset = nullptr;
    std::vector<Column> columns;
    std::vector<int64_t> samples;
    Random random;  // Sample i draws from random.For(i), whichever worker and thread reads it.
  };

  Loader(std::vector<Slot> slots, int threads);
  ~Loader();

  // The slot must be idle: new, or reported done by Await.
  void Start(int slot, Request request);

  // Nothing if the slot is not done after `timeout`. Of several errors it gives the first sample's.
  std::optional<absl::Status> Await(int slot, absl::Duration timeout);

  // Of a slot that is done: the column, if any, that lies in its `bytes`. That is the one with a
  // `byte_scaling`, unless a sample of this batch needs floats; then all of them are floats.
  std::optional<size_t> ByteColumn(int slot);

 private:
  struct Task {
    Request request;
    std::vector<Dataset::Form> forms;  // Of each sample, in the column with a `byte_scaling`.
    std::optional<size_t> byte_column;
    uint64_t order = 0;  // Older tasks go first.
    int64_t claimed = 0;
    int64_t finished = 0;
    int64_t first_failure = 0;
    absl::Status status;
  };

  void Work();
  Task* OldestUnclaimed();

  const std::vector<Slot> slots_;
  const int num_threads_;
  std::mutex mutex_;  // Guards the tasks, `started_` and `stopping_`.
  std::condition_variable has_work_;
  std::condition_variable has_finished_;
  std::vector<Task> tasks_;  // One for each slot.
  uint64_t started_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep
