// The C++ interface of Lockstep's kvstore. docs/api.md explains the calls.
//
// It is a header over the C interface, so it works with any compiler of C++17 and any standard
// library. An array is anything with data() and size(), such as a vector or a span.

#ifndef LOCKSTEP_KVSTORE_H_
#define LOCKSTEP_KVSTORE_H_

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/lockstep.h"

namespace lockstep {

class Error : public std::runtime_error {
 public:
  explicit Error(lockstep_status status)
      : std::runtime_error(lockstep_last_error()), status_(status) {}

  lockstep_status status() const { return status_; }

 private:
  lockstep_status status_;
};

using Handle = lockstep_handle;

struct Optimizer : lockstep_optimizer {
  // `optimizer_name` must last until SetOptimizer has returned.
  Optimizer(const char* optimizer_name, double rate)
      : lockstep_optimizer(lockstep_default_optimizer(optimizer_name)) {
    lr = rate;
  }
};

// Every call throws Error if it fails.
class KvStore {
 public:
  // Without a type it is the launch's --kv_store, or "local" outside a launch.
  explicit KvStore(const std::string& type = "") { Check(lockstep_create(type.c_str(), &store_)); }
  KvStore(const KvStore&) = delete;
  KvStore& operator=(const KvStore&) = delete;
  // Leaves the job's rounds, unless an exception is on its way: a crash must not look like an exit.
  ~KvStore() {
    if (std::uncaught_exceptions() == 0) lockstep_leave(store_);
    lockstep_destroy(store_);
  }

  int rank() const { return lockstep_rank(store_); }
  int num_workers() const { return lockstep_num_workers(store_); }
  lockstep_store* c_store() const { return store_; }

  // Without a shape the key has one axis.
  template <typename Floats>
  void Init(const std::string& key, const Floats& values, std::vector<int64_t> shape = {}) {
    FitShape(Size(values), shape);
    Check(lockstep_init(store_, key.c_str(), shape.data(), static_cast<int>(shape.size()),
                        values.data()));
  }
  template <typename Floats>
  void Broadcast(const std::string& key, Floats&& values, std::vector<int64_t> shape = {}) {
    FitShape(Size(values), shape);
    Check(lockstep_broadcast(store_, key.c_str(), shape.data(), static_cast<int>(shape.size()),
                             values.data()));
  }
  void InitRows(const std::string& key, int64_t rows, int64_t width, double deviation = 0,
                uint64_t seed = 0) {
    Check(lockstep_init_rows(store_, key.c_str(), rows, width, deviation, seed));
  }

  void SetOptimizer(const Optimizer& optimizer) {
    Check(lockstep_set_optimizer(store_, &optimizer));
  }
  void SetLearningRate(double lr) { Check(lockstep_set_learning_rate(store_, lr)); }
  void SetCompression(const std::string& type, double threshold = 0.5) {
    Check(lockstep_set_compression(store_, type.c_str(), threshold));
  }

  // None of these five waits for a round. `out` is in use until its handle has been waited for.
  template <typename Floats>
  Handle Push(const std::string& key, const Floats& values, int priority = 0) {
    Handle handle = 0;
    Check(lockstep_push(store_, key.c_str(), values.data(), Size(values), priority, &handle));
    return handle;
  }
  template <typename Out>
  [[nodiscard]] Handle Pull(const std::string& key, Out&& out, int priority = 0) {
    Handle handle = 0;
    Check(lockstep_pull(store_, key.c_str(), out.data(), Size(out), priority, &handle));
    return handle;
  }
  template <typename Floats, typename Out>
  [[nodiscard]] Handle PushPull(const std::string& key, const Floats& values, Out&& out,
                                int priority = 0) {
    if (Size(values) != Size(out))
      throw std::invalid_argument("the arrays for the key " + key + " differ in size");
    Handle handle = 0;
    Check(lockstep_pushpull(store_, key.c_str(), values.data(), out.data(), Size(out), priority,
                            &handle));
    return handle;
  }
  template <typename Ids, typename Floats>
  Handle PushRows(const std::string& key, const Ids& row_ids, const Floats& values,
                  int priority = 0) {
    Handle handle = 0;
    Check(lockstep_push_rows(store_, key.c_str(), row_ids.data(), Size(row_ids), values.data(),
                             Size(values), priority, &handle));
    return handle;
  }
  template <typename Ids, typename Out>
  [[nodiscard]] Handle PullRows(const std::string& key, const Ids& row_ids, Out&& out,
                                int priority = 0) {
    Handle handle = 0;
    Check(lockstep_pull_rows(store_, key.c_str(), row_ids.data(), Size(row_ids), out.data(),
                             Size(out), priority, &handle));
    return handle;
  }

  void Wait(Handle handle) { Check(lockstep_wait(store_, handle)); }
  bool IsDone(Handle handle) {
    int is_done = 0;
    Check(lockstep_test(store_, handle, &is_done));
    return is_done != 0;
  }
  void WaitAll() { Check(lockstep_wait_all(store_)); }
  void Barrier() { Check(lockstep_barrier(store_)); }

  void Save(const std::string& path) { Check(lockstep_save(store_, path.c_str())); }
  void Load(const std::string& path) { Check(lockstep_load(store_, path.c_str())); }

 private:
  static void Check(lockstep_status status) {
    if (status != LOCKSTEP_OK) throw Error(status);
  }
  template <typename Array>
  static int64_t Size(const Array& array) {
    return static_cast<int64_t>(array.size());
  }
  static void FitShape(int64_t count, std::vector<int64_t>& shape) {
    if (shape.empty()) shape.push_back(count);
    double product = 1;
    for (const int64_t size : shape) product *= static_cast<double>(size);
    if (product != static_cast<double>(count))
      throw std::invalid_argument("the shape does not fit the array's size");
  }

  lockstep_store* store_ = nullptr;
};

}  // namespace lockstep

#endif  // LOCKSTEP_KVSTORE_H_
