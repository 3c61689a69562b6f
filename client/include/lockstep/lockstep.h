/* The C interface of Lockstep's kvstore. docs/api.md explains the calls.
 *
 * Every call that returns a lockstep_status may fail, and lockstep_last_error then says why. Any
 * thread may call, and the calls of one store take turns. Values are float32 in row-major order. */

#ifndef LOCKSTEP_LOCKSTEP_H_
#define LOCKSTEP_LOCKSTEP_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int lockstep_status;
#define LOCKSTEP_OK 0
#define LOCKSTEP_FAILED 1      /* The job has failed, or a file could not be written. */
#define LOCKSTEP_BAD_INPUT 2   /* The call was wrong, and has changed nothing. */
#define LOCKSTEP_INTERRUPTED 3 /* The interrupt check has ended a wait. */

typedef struct lockstep_store lockstep_store;
typedef int64_t lockstep_handle;

typedef struct lockstep_optimizer {
  const char* name; /* sgd, nag, adam, adamw or adagrad */
  double lr;
  double momentum;
  double weight_decay;
  double beta1;
  double beta2;
  double epsilon;
  double clip_gradient; /* 0 for none */
  double rescale_grad;  /* what a round's sum is multiplied by */
} lockstep_optimizer;

/* Of this thread's last call that failed. */
const char* lockstep_last_error(void);

/* Waits of the main thread call `check` several times a second, and end if it returns other than 0.
 * Null for none. */
void lockstep_set_interrupt_check(int (*check)(void));

/* `type` is "dist_sync", "dist_async" or "local". Null means the launch's --kv_store, or "local".
 */
lockstep_status lockstep_create(const char* type, lockstep_store** store);
/* Sends what is left, and leaves the job's rounds. Exiting with 0 without it may lose pushes. */
lockstep_status lockstep_leave(lockstep_store* store);
void lockstep_destroy(lockstep_store* store);

int lockstep_rank(const lockstep_store* store);
int lockstep_num_workers(const lockstep_store* store);
int lockstep_num_servers(const lockstep_store* store);
const char* lockstep_type(const lockstep_store* store);

/* Every worker initialises every key that it uses. The values of rank 0 win. */
lockstep_status lockstep_init(lockstep_store* store, const char* key, const int64_t* shape,
                              int num_axes, const float* values);
/* Init, and then a pull into `values`. */
lockstep_status lockstep_broadcast(lockstep_store* store, const char* key, const int64_t* shape,
                                   int num_axes, float* values);
/* A table that is made on the servers: zeros, or normal with a `deviation` above 0. */
lockstep_status lockstep_init_rows(lockstep_store* store, const char* key, int64_t rows,
                                   int64_t width, double deviation, uint64_t seed);

/* PyTorch's defaults for the optimizer called `name`, with a rate of 0.001. */
lockstep_optimizer lockstep_default_optimizer(const char* name);
/* These three hold for this worker's pushes from now on. */
lockstep_status lockstep_set_optimizer(lockstep_store* store, const lockstep_optimizer* optimizer);
lockstep_status lockstep_set_learning_rate(lockstep_store* store, double lr);
/* `type` is "none", "fp16", "bf16" or "2bit". */
lockstep_status lockstep_set_compression(lockstep_store* store, const char* type, double threshold);

/* A push has read `values` when it returns. With a null `handle` a pull returns when `out` is
 * written; otherwise `out` is in use until the handle has been waited for. Higher priorities go
 * first. `count` is the number of floats. */
lockstep_status lockstep_push(lockstep_store* store, const char* key, const float* values,
                              int64_t count, int priority, lockstep_handle* handle);
lockstep_status lockstep_pull(lockstep_store* store, const char* key, float* out, int64_t count,
                              int priority, lockstep_handle* handle);
lockstep_status lockstep_pushpull(lockstep_store* store, const char* key, const float* values,
                                  float* out, int64_t count, int priority, lockstep_handle* handle);
/* The same for each key in turn, and much faster for many small ones. With null `values` it only
 * pulls, and with null `outs` it only pushes. If it is interrupted, the handle stands for the keys
 * that it has begun. */
lockstep_status lockstep_pushpull_list(lockstep_store* store, int64_t num_keys,
                                       const char* const* keys, const float* const* values,
                                       float* const* outs, const int64_t* counts, int priority,
                                       lockstep_handle* handle);
lockstep_status lockstep_push_rows(lockstep_store* store, const char* key, const int64_t* row_ids,
                                   int64_t num_rows, const float* values, int64_t count,
                                   int priority, lockstep_handle* handle);
lockstep_status lockstep_pull_rows(lockstep_store* store, const char* key, const int64_t* row_ids,
                                   int64_t num_rows, float* out, int64_t count, int priority,
                                   lockstep_handle* handle);

/* Without copies. The first waits until the key's own buffer is free; a push from there copies
 * nothing. A pull with a null `out` leaves the values where they arrive, and the second gives them
 * piece by piece, with a count of 0 after the last. They last until the next push or barrier. */
lockstep_status lockstep_buffer(lockstep_store* store, const char* key, float** buffer,
                                int64_t* count);
lockstep_status lockstep_pulled_piece(lockstep_store* store, const char* key, int64_t piece,
                                      const float** values, int64_t* count);

lockstep_status lockstep_wait(lockstep_store* store, lockstep_handle handle);
lockstep_status lockstep_test(lockstep_store* store, lockstep_handle handle, int* is_done);
lockstep_status lockstep_wait_all(lockstep_store* store);
lockstep_status lockstep_barrier(lockstep_store* store);

/* One worker saves, as safetensors with the optimizer's state. All workers load. */
lockstep_status lockstep_save(lockstep_store* store, const char* path);
lockstep_status lockstep_load(lockstep_store* store, const char* path);

#ifdef __cplusplus
}
#endif

#endif /* LOCKSTEP_LOCKSTEP_H_ */
