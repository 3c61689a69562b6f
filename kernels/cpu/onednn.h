// Runs oneDNN's primitives on plain pointers, making each one once.

#pragma once

#include <dnnl.hpp>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/bytes.h"
#include "base/status.h"
#include "kernels/cpu/held_weights.h"
#include "kernels/cpu/scratch.h"
#include "kernels/specs.h"

namespace lockstep {

class OneDnn {
 public:
  struct Argument {
    int id = 0;      // DNNL_ARG_...
    DevicePtr data;  // Left out if null.
  };

  // A primitive. If it chooses the layout of its weights, `plain_weights` says how the caller has
  // them, and they are reordered on the way in or, for a gradient, on the way out.
  struct Recipe {
    dnnl::primitive_desc description;
    int weights_id = 0;
    dnnl::memory::desc plain_weights;
    int scaled_axes = 0;  // If not 0, the mask of the weights' axes along which kFactors run.
  };

  // The id of a last argument, by which the weights are multiplied as they are reordered.
  static constexpr int kFactors = DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC;

  // `held` must outlive it.
  explicit OneDnn(HeldWeights& held) : held_(held) {}

  // `key` must determine what `make` returns, and which arguments are null.
  void Run(const std::string& key, absl::FunctionRef<Recipe()> make,
           std::initializer_list<Argument> arguments);

  // c[m, n] = a * b + keep * c, where `a_form` and `b_form` are 'N', or 'T' for a transposed
  // matrix.
  void Multiply(char a_form, char b_form, int64_t m, int64_t n, int64_t k, DevicePtr a, DevicePtr b,
                float keep, DevicePtr c);

  const dnnl::engine& engine() const { return engine_; }
  static dnnl::primitive_attr Attributes(const dnnl::post_ops& afterwards = {});
  const absl::Status& status() const { return status_; }  // The first failure.

 private:
  struct Prepared {
    dnnl::primitive primitive;
    std::vector<dnnl_exec_arg_t> arguments;
    std::vector<dnnl::memory> memories;  // Of the caller's arguments that are not null, in order.
    std::vector<bool> is_bfloat16;       // For each of those.
    dnnl::memory scratchpad;
    int weights_id = 0;
    dnnl::reorder reorder;  // Empty if the plain layout will do.
    dnnl::memory plain_weights;
    dnnl::memory chosen_weights;
    dnnl::memory factors;  // Or empty.
  };

  Prepared Prepare(const Recipe& recipe, std::initializer_list<Argument> arguments) const;
  void PlaceWeights(const std::string& key, Prepared& prepared);
  void Execute(const std::string& key, Prepared& prepared,
               std::initializer_list<Argument> arguments);

  const dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  const dnnl::stream stream_{engine_};
  HeldWeights& held_;
  absl::flat_hash_map<std::string, Prepared> prepared_;
  Scratch scratchpad_;
  Scratch weights_;
  absl::Status status_;
};

// A key for OneDnn::Run. The parts are numbers, or structs without padding.
template <typename... Parts>
std::string KeyOf(std::string_view operation, const Parts&... parts) {
  return absl::StrCat(operation, BytesOf(parts)...);
}

// A Window as oneDNN wants it: in two dimensions if it can be, and with dilation 0 for none.
struct DnnlWindow {
  explicit DnnlWindow(const Window& window);

  dnnl::memory::dims input;
  dnnl::memory::dims output;
  dnnl::memory::dims kernel;
  dnnl::memory::dims stride;
  dnnl::memory::dims padding;
  dnnl::memory::dims dilation;
};

dnnl::memory::desc ChannelsLast(int64_t batch, int64_t channels,
                                const dnnl::memory::dims& positions,
                                dnnl::memory::data_type type = dnnl::memory::data_type::f32);
dnnl::memory::desc RowMajor(const dnnl::memory::dims& sizes);

}  // namespace lockstep
