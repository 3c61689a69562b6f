#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <memory>
#include <source_location>
#include <type_traits>

#include "base/status.h"

namespace lockstep::cuda {

// Keeps the first failure of any CUDA, cuDNN or cuBLAS call. Each Check says whether all is well so
// far.
class Errors {
 public:
  using Where = std::source_location;

  bool Check(cudaError_t code, Where where = Where::current()) {
    return code == cudaSuccess ? ok() : Note("CUDA", cudaGetErrorString(code), where);
  }
  bool Check(cudnnStatus_t code, Where where = Where::current()) {
    return code == CUDNN_STATUS_SUCCESS ? ok() : Note("cuDNN", cudnnGetErrorString(code), where);
  }
  bool Check(cublasStatus_t code, Where where = Where::current()) {
    return code == CUBLAS_STATUS_SUCCESS ? ok()
                                         : Note("cuBLAS", cublasGetStatusString(code), where);
  }

  // NVIDIA's libraries count in int.
  int Narrow(int64_t size) {
    if (size <= INT32_MAX) return static_cast<int>(size);
    Fail(Failure(
        "an array of ", size,
        " values is too large for a GPU's libraries; more --slices make each slice smaller"));
    return 1;
  }

  void Fail(const absl::Status& status) { status_.Update(status); }
  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

 private:
  bool Note(const char* library, const char* message, Where where) {
    Fail(Failure(library, " failed at ", where.file_name(), ":", where.line(), ": ", message));
    return false;
  }

  absl::Status status_;
};

// A handle or a descriptor that is destroyed with its last copy. `errors` must outlive it.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <typename Handle, typename Code>
Owned<Handle> Create(Errors& errors, Code (*create)(Handle*), Code (*destroy)(Handle),
                     Errors::Where where = Errors::Where::current()) {
  Handle handle = nullptr;
  if (!errors.ok() || !errors.Check(create(&handle), where)) return nullptr;
  return {handle, [&errors, destroy, where](Handle made) { errors.Check(destroy(made), where); }};
}

}  // namespace lockstep::cuda
