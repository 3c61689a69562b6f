#include "kernels/cpu/onednn.h"

namespace lockstep {

using dnnl::memory;

dnnl::primitive_attr OneDnn::Attributes(const dnnl::post_ops& afterwards) {
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(afterwards);
  attributes.set_deterministic(true);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

OneDnn::Prepared OneDnn::Prepare(const Recipe& recipe,
                                 std::initializer_list<Argument> arguments) const {
  Prepared prepared = {.primitive = dnnl::primitive(recipe.description),
                       .weights_id = recipe.weights_id};
  const auto add = [&](int id) {
    memory argument(recipe.description.query_md(dnnl::query::exec_arg_md, id), engine_,
                    DNNL_MEMORY_NONE);
    prepared.arguments.push_back({id, argument.get()});
    return argument;
  };
  for (const auto& [id, data] : arguments) {
    if (!data) continue;
    memory argument;
    if (id == kFactors) {
      const memory::dims sizes = recipe.plain_weights.get_dims();
      const int64_t count = sizes[0] * (recipe.scaled_axes == 1 ? 1 : sizes[1]);
      argument = prepared.factors = memory(RowMajor({count}), engine_, DNNL_MEMORY_NONE);
    } else {
      argument = add(id);
    }
    if (id == recipe.weights_id &&
        (argument.get_desc() != recipe.plain_weights || recipe.scaled_axes != 0)) {
      prepared.chosen_weights = argument;
      argument = prepared.plain_weights = memory(recipe.plain_weights, engine_, DNNL_MEMORY_NONE);
      dnnl::primitive_attr scaling;
      if (recipe.scaled_axes != 0) scaling.set_scales_mask(DNNL_ARG_SRC, recipe.scaled_axes);
      prepared.reorder = id == DNNL_ARG_WEIGHTS
                             ? dnnl::reorder(argument, prepared.chosen_weights, scaling)
                             : dnnl::reorder(prepared.chosen_weights, argument);
    }
    prepared.memories.push_back(argument);
    prepared.is_bfloat16.push_back(argument.get_desc().get_data_type() == memory::data_type::bf16);
  }
  prepared.scratchpad = add(DNNL_ARG_SCRATCHPAD);
  return prepared;
}

void OneDnn::PlaceWeights(const std::string& key, Prepared& prepared) {
  memory& chosen = prepared.chosen_weights;
  const size_t bytes = chosen.get_desc().get_size();
  const auto reorder = [&](void* to) {
    chosen.set_data_handle(to);
    std::unordered_map<int, memory> arguments = {{DNNL_ARG_FROM, prepared.plain_weights},
                                                 {DNNL_ARG_TO, chosen}};
    if (prepared.factors) arguments[kFactors] = prepared.factors;
    prepared.reorder.execute(stream_, arguments);
  };
  if (prepared.weights_id != DNNL_ARG_WEIGHTS) {
    chosen.set_data_handle(weights_.Get(bytes));
  } else if (void* held =
                 held_.Find(prepared.plain_weights.get_data_handle(), key, bytes, reorder)) {
    chosen.set_data_handle(held);
  } else {
    reorder(weights_.Get(bytes));
  }
}

void OneDnn::Execute(const std::string& key, Prepared& prepared,
                     std::initializer_list<Argument> arguments) {
  auto next = prepared.memories.begin();
  for (const Argument& argument : arguments) {
    if (!argument.data) continue;
    const bool is_bfloat16 = prepared.is_bfloat16[next - prepared.memories.begin()];
    (next++)->set_data_handle(is_bfloat16 ? static_cast<void*>(argument.data.as<Bfloat16>())
                                          : argument.data.as());
  }
  prepared.scratchpad.set_data_handle(scratchpad_.Get(prepared.scratchpad.get_desc().get_size()));
  if (prepared.reorder) PlaceWeights(key, prepared);
  dnnl::error::wrap_c_api(dnnl_primitive_execute(prepared.primitive.get(), stream_.get(),
                                                 static_cast<int>(prepared.arguments.size()),
                                                 prepared.arguments.data()),
                          "could not run a primitive");
  if (prepared.reorder && prepared.weights_id != DNNL_ARG_WEIGHTS) {
    prepared.reorder.execute(stream_, prepared.chosen_weights, prepared.plain_weights);
  }
}

void OneDnn::Run(const std::string& key, absl::FunctionRef<Recipe()> make,
                 std::initializer_list<Argument> arguments) {
  if (!status_.ok()) return;
  try {
    auto entry = prepared_.find(key);
    if (entry == prepared_.end()) entry = prepared_.emplace(key, Prepare(make(), arguments)).first;
    Execute(key, entry->second, arguments);
  } catch (const std::exception& error) {
    status_ = Failure("oneDNN: ", error.what());
  }
}

void OneDnn::Multiply(char a_form, char b_form, int64_t m, int64_t n, int64_t k, DevicePtr a,
                      DevicePtr b, float keep, DevicePtr c) {
  if (dnnl_sgemm(a_form, b_form, m, n, k, 1, a.as(), a_form == 'N' ? k : m, b.as(),
                 b_form == 'N' ? n : k, keep, c.as(), n) != dnnl_success) {
    status_.Update(
        Failure("oneDNN: could not multiply matrices of ", m, " x ", k, " and ", k, " x ", n));
  }
}

DnnlWindow::DnnlWindow(const Window& window) {
  for (int i = window.is_flat() ? 1 : 0; i < 3; ++i) {
    input.push_back(window.input[i]);
    output.push_back(window.output()[i]);
    kernel.push_back(window.kernel[i]);
    stride.push_back(window.stride[i]);
    padding.push_back(window.padding[i]);
    dilation.push_back(window.dilation[i] - 1);
  }
}

memory::desc ChannelsLast(int64_t batch, int64_t channels, const memory::dims& positions,
                          memory::data_type type) {
  memory::dims sizes = {batch, channels};
  sizes.insert(sizes.end(), positions.begin(), positions.end());
  return {sizes, type,
          positions.size() == 2 ? memory::format_tag::nhwc : memory::format_tag::ndhwc};
}

memory::desc RowMajor(const memory::dims& sizes) {
  memory::dims strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
  return {sizes, memory::data_type::f32, strides};
}

}  // namespace lockstep
