// The store's part of the C interface. Its header declares these functions extern "C".

#include <unistd.h>

#include <mutex>

#include "client/c_calls.h"
#include "client/key_files.h"
#include "client/open_store.h"

using lockstep::BadInput;
using lockstep::KeyClient;

struct lockstep_store {
  std::unique_ptr<KeyClient> client;
  std::mutex mutex;  // Guards the client, apart from its rank and setup, and `has_left`.
  bool has_left = false;
  const pid_t owner = getpid();
};

namespace {

lockstep_status With(lockstep_store* store, const char* text,
                     absl::FunctionRef<absl::Status(KeyClient&)> call) {
  return lockstep::Guarded([&] {
    if (store == nullptr || text == nullptr) return BadInput("the store, or a name, is null");
    if (store->client->setup().job().kv_store() != "local")
      RETURN_IF_ERROR(lockstep::CheckNotForked(store->owner));
    const std::scoped_lock lock(store->mutex);
    return store->has_left ? BadInput("this worker has left the store") : call(*store->client);
  });
}

// Hands the handle over, or else waits for it if it `reads`.
absl::Status Conclude(KeyClient& client, const absl::StatusOr<KeyClient::Handle>& started,
                      bool reads, lockstep_handle* handle) {
  if (!started.ok()) return started.status();
  if (handle != nullptr) *handle = *started;
  return handle == nullptr && reads ? client.queue().Await(*started) : absl::OkStatus();
}

absl::Status CheckArray(const void* array, int64_t count) {
  return count < 0 || (array == nullptr && count > 0)
             ? BadInput("an array is null, or its size negative")
             : absl::OkStatus();
}

absl::StatusOr<KeyClient::Transfer> TransferOf(const char* key, bool pushes, const float* values,
                                               bool pulls, float* out, int64_t count) {
  if (key == nullptr) return BadInput("a key is null");
  if (count <= 0 || (pushes && values == nullptr))
    return BadInput("the array for the key ", lockstep::Quoted(key), " is null or empty");
  const auto size = static_cast<size_t>(count);
  return KeyClient::Transfer{
      key, {values, pushes ? size : 0}, pulls, {out, out == nullptr ? 0 : size}};
}

absl::Status Start(KeyClient& client, std::span<const KeyClient::Transfer> transfers, bool pulls,
                   int priority, lockstep_handle* handle) {
  KeyClient::Handle own = 0;
  RETURN_IF_ERROR(client.Start(transfers, priority, handle == nullptr ? own : *handle));
  return handle == nullptr && pulls ? client.queue().Await(own) : absl::OkStatus();
}

lockstep_status Transfer(lockstep_store* store, const char* key, bool pushes, const float* values,
                         bool pulls, float* out, int64_t count, int priority,
                         lockstep_handle* handle) {
  return With(store, key, [&](KeyClient& client) -> absl::Status {
    ASSIGN_OR_RETURN(const auto transfer, TransferOf(key, pushes, values, pulls, out, count));
    return Start(client, {&transfer, 1}, pulls, priority, handle);
  });
}

absl::Status CheckHandle(KeyClient& client, lockstep_handle handle) {
  return client.queue().Knows(handle) ? absl::OkStatus()
                                      : BadInput(handle, " is no handle of this store");
}

}  // namespace

lockstep_status lockstep_create(const char* type, lockstep_store** store) {
  return lockstep::Guarded([&]() -> absl::Status {
    if (store == nullptr) return BadInput("the place for the store is null");
    ASSIGN_OR_RETURN(auto client,
                     lockstep::OpenStore(type == nullptr ? "" : type, lockstep::AskInterruptCheck));
    *store = new lockstep_store{std::move(client)};
    return absl::OkStatus();
  });
}

lockstep_status lockstep_leave(lockstep_store* store) {
  return With(store, "", [&](KeyClient& client) {
    store->has_left = true;
    return client.Leave();
  });
}

// A forked process would wait for ever for its parent's threads.
void lockstep_destroy(lockstep_store* store) {
  if (store != nullptr && store->owner == getpid()) delete store;
}

int lockstep_rank(const lockstep_store* store) { return store->client->rank(); }
int lockstep_num_workers(const lockstep_store* store) {
  return store->client->setup().num_workers();
}
int lockstep_num_servers(const lockstep_store* store) {
  return store->client->setup().servers_size();
}
const char* lockstep_type(const lockstep_store* store) {
  return store->client->setup().job().kv_store().c_str();
}

lockstep_status lockstep_init(lockstep_store* store, const char* key, const int64_t* shape,
                              int num_axes, const float* values) {
  return With(store, key, [&](KeyClient& client) {
    RETURN_IF_ERROR(CheckArray(shape, num_axes));
    const lockstep::Shape sizes(shape, shape + num_axes);
    const int64_t count = lockstep::CheckedNumValues(sizes, INT64_MAX).value_or(0);
    RETURN_IF_ERROR(CheckArray(values, count));
    return client.Init(key, sizes, {values, static_cast<size_t>(count)});
  });
}

lockstep_status lockstep_broadcast(lockstep_store* store, const char* key, const int64_t* shape,
                                   int num_axes, float* values) {
  const lockstep_status status = lockstep_init(store, key, shape, num_axes, values);
  return status != LOCKSTEP_OK
             ? status
             : lockstep_pull(store, key, values, lockstep::NumValues({shape, shape + num_axes}), 0,
                             nullptr);
}

lockstep_status lockstep_init_rows(lockstep_store* store, const char* key, int64_t rows,
                                   int64_t width, double deviation, uint64_t seed) {
  return With(store, key, [&](KeyClient& client) {
    return client.InitRows(key, rows, width, static_cast<float>(deviation), seed);
  });
}

lockstep_status lockstep_set_optimizer(lockstep_store* store, const lockstep_optimizer* optimizer) {
  return With(store, "", [&](KeyClient& client) -> absl::Status {
    if (optimizer == nullptr) return BadInput("the optimizer is null");
    ASSIGN_OR_RETURN(const lockstep::proto::Optimizer settings,
                     lockstep::OptimizerFrom(*optimizer));
    return client.SetOptimizer(settings);
  });
}

lockstep_status lockstep_set_learning_rate(lockstep_store* store, double lr) {
  return With(store, "", [&](KeyClient& client) { return client.SetRate(lr); });
}

lockstep_status lockstep_set_compression(lockstep_store* store, const char* type,
                                         double threshold) {
  return With(store, type,
              [&](KeyClient& client) { return client.SetCompression(type, threshold); });
}

lockstep_status lockstep_push(lockstep_store* store, const char* key, const float* values,
                              int64_t count, int priority, lockstep_handle* handle) {
  return Transfer(store, key, /*pushes=*/true, values, /*pulls=*/false, nullptr, count, priority,
                  handle);
}

lockstep_status lockstep_pull(lockstep_store* store, const char* key, float* out, int64_t count,
                              int priority, lockstep_handle* handle) {
  return Transfer(store, key, /*pushes=*/false, nullptr, /*pulls=*/true, out, count, priority,
                  handle);
}

lockstep_status lockstep_pushpull(lockstep_store* store, const char* key, const float* values,
                                  float* out, int64_t count, int priority,
                                  lockstep_handle* handle) {
  return Transfer(store, key, /*pushes=*/true, values, /*pulls=*/true, out, count, priority,
                  handle);
}

lockstep_status lockstep_pushpull_list(lockstep_store* store, int64_t num_keys,
                                       const char* const* keys, const float* const* values,
                                       float* const* outs, const int64_t* counts, int priority,
                                       lockstep_handle* handle) {
  return With(store, "", [&](KeyClient& client) -> absl::Status {
    const bool pushes = values != nullptr;
    const bool pulls = outs != nullptr;
    RETURN_IF_ERROR(CheckArray(static_cast<const void*>(keys), num_keys));
    RETURN_IF_ERROR(CheckArray(counts, num_keys));
    if (num_keys > 0 && !pushes && !pulls) return BadInput("a list needs values, outs or both");
    std::vector<KeyClient::Transfer> transfers(num_keys);
    for (int64_t i = 0; i < num_keys; ++i) {
      ASSIGN_OR_RETURN(transfers[i], TransferOf(keys[i], pushes, pushes ? values[i] : nullptr,
                                                pulls, pulls ? outs[i] : nullptr, counts[i]));
    }
    return Start(client, transfers, pulls, priority, handle);
  });
}

lockstep_status lockstep_push_rows(lockstep_store* store, const char* key, const int64_t* row_ids,
                                   int64_t num_rows, const float* values, int64_t count,
                                   int priority, lockstep_handle* handle) {
  return With(store, key, [&](KeyClient& client) {
    RETURN_IF_ERROR(CheckArray(row_ids, num_rows));
    RETURN_IF_ERROR(CheckArray(values, count));
    return Conclude(
        client,
        client.PushRows(key, {row_ids, row_ids + num_rows}, {values, values + count}, priority),
        /*reads=*/false, handle);
  });
}

lockstep_status lockstep_pull_rows(lockstep_store* store, const char* key, const int64_t* row_ids,
                                   int64_t num_rows, float* out, int64_t count, int priority,
                                   lockstep_handle* handle) {
  return With(store, key, [&](KeyClient& client) {
    RETURN_IF_ERROR(CheckArray(row_ids, num_rows));
    RETURN_IF_ERROR(CheckArray(out, count));
    return Conclude(
        client, client.PullRows(key, {row_ids, row_ids + num_rows}, {out, out + count}, priority),
        /*reads=*/true, handle);
  });
}

lockstep_status lockstep_buffer(lockstep_store* store, const char* key, float** buffer,
                                int64_t* count) {
  return With(store, key, [&](KeyClient& client) -> absl::Status {
    ASSIGN_OR_RETURN(const std::span<float> values, client.Buffer(key));
    *buffer = values.data();
    *count = std::ssize(values);
    return absl::OkStatus();
  });
}

lockstep_status lockstep_pulled_piece(lockstep_store* store, const char* key, int64_t piece,
                                      const float** values, int64_t* count) {
  return With(store, key, [&](KeyClient& client) {
    const auto entry = client.keys().find(key);
    if (entry == client.keys().end() || piece < 0 || entry->second.pieces[0].empty())
      return BadInput("the key ", lockstep::Quoted(key), " has not been pulled in place");
    const std::span<const float> floats = piece < std::ssize(entry->second.pieces)
                                              ? entry->second.pieces[piece].floats()
                                              : std::span<const float>();
    *values = floats.data();
    *count = std::ssize(floats);
    return absl::OkStatus();
  });
}

lockstep_status lockstep_wait(lockstep_store* store, lockstep_handle handle) {
  return With(store, "", [&](KeyClient& client) {
    RETURN_IF_ERROR(CheckHandle(client, handle));
    return client.queue().Await(handle);
  });
}

lockstep_status lockstep_test(lockstep_store* store, lockstep_handle handle, int* is_done) {
  return With(store, "", [&](KeyClient& client) {
    RETURN_IF_ERROR(CheckHandle(client, handle));
    RETURN_IF_ERROR(client.queue().Pump());
    *is_done = client.queue().IsDone(handle) ? 1 : 0;
    return absl::OkStatus();
  });
}

lockstep_status lockstep_wait_all(lockstep_store* store) {
  return With(store, "", [](KeyClient& client) { return client.queue().AwaitAll(); });
}

lockstep_status lockstep_barrier(lockstep_store* store) {
  return With(store, "", [](KeyClient& client) { return client.Barrier().status(); });
}

lockstep_status lockstep_save(lockstep_store* store, const char* path) {
  return With(store, path, [&](KeyClient& client) { return lockstep::SaveKeys(client, path); });
}

lockstep_status lockstep_load(lockstep_store* store, const char* path) {
  return With(store, path, [&](KeyClient& client) { return lockstep::LoadKeys(client, path); });
}

// These two are no public interface. With them, Python checks a whole list before it begins.
extern "C" lockstep_status lockstep_check_init(lockstep_store* store, const char* key,
                                               const int64_t* shape, int num_axes) {
  return With(store, key,
              [&](KeyClient& client) { return client.CheckInit(key, {shape, shape + num_axes}); });
}

extern "C" lockstep_status lockstep_check_rows(lockstep_store* store, const char* key,
                                               const int64_t* ids, size_t num_ids, size_t count) {
  return With(store, key,
              [&](KeyClient& client) { return client.CheckRows(key, {ids, num_ids}, count); });
}
