// The sizes and options of the kernels. Activations have their channels last: [batch, depth,
// height, width, channels]. One and two dimensions are three with leading sizes of 1.

#pragma once

#include <array>
#include <cstdint>

#include "kernels/device_ptr.h"

namespace lockstep {

using Dims = std::array<int64_t, 3>;  // Depth, height, width.

// Arrays that share a buffer start at multiples of this, since a GPU's libraries want them aligned.
inline constexpr int64_t kArrayAlignValues = 16;

inline constexpr Dims kOnes = {1, 1, 1};
inline constexpr int64_t Volume(const Dims& dims) { return dims[0] * dims[1] * dims[2]; }

// A window that slides over an input with zeros, or nothing, around it.
struct Window {
  Dims input = kOnes;
  Dims kernel = kOnes;
  Dims stride = kOnes;
  Dims padding = {0, 0, 0};
  Dims dilation = kOnes;

  // A size is 0 if the window does not fit.
  constexpr Dims output() const {
    Dims sizes{};
    for (int i = 0; i < 3; ++i) {
      const int64_t room = input[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1;
      sizes[i] = room < 0 ? 0 : room / stride[i] + 1;
    }
    return sizes;
  }
  // Whether two spatial axes are enough for it.
  bool is_flat() const { return input[0] == 1 && kernel[0] == 1 && padding[0] == 0; }
  bool operator==(const Window&) const = default;
};

// Weights are PyTorch's [out_channels, in_channels / groups, kernel...]. With the default window
// this is a dense layer, and `batch` its rows.
struct ConvSpec {
  int64_t batch = 1;
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  int64_t groups = 1;
  Window window;

  bool is_dense() const { return groups == 1 && window == Window(); }
  int64_t input_values() const { return batch * Volume(window.input) * in_channels; }
  int64_t output_values() const { return batch * Volume(window.output()) * out_channels; }
  int64_t weight_values() const {
    return out_channels * (in_channels / groups) * Volume(window.kernel);
  }
  double flops() const {
    return 2 * static_cast<double>(weight_values()) *
           static_cast<double>(batch * Volume(window.output()));
  }
};

// As in PyTorch, an average counts the padding, and the first of equal maxima gets the gradient.
struct PoolSpec {
  enum Kind : int64_t { kMax, kAverage };  // NOLINT(performance-enum-size): specs have no padding.

  Kind kind = kMax;
  int64_t batch = 1;
  int64_t channels = 1;
  Window window;

  int64_t input_values() const { return batch * Volume(window.input) * channels; }
  int64_t output_values() const { return batch * Volume(window.output()) * channels; }
};

struct PoolArrays {
  DevicePtr x;
  DevicePtr y;
  DevicePtr choices;  // For a maximum: of the size of `y`, for what the back end wants to remember.
};

// Planar [samples, channels, positions] bytes, each of which stands for (byte - mean) / deviation
// of its channel. The defaults take plain bytes to 0..1.
struct ByteScaling {
  int64_t samples = 0;
  int64_t channels = 1;  // At most 3.
  int64_t positions = 1;
  std::array<float, 3> mean = {0, 0, 0};
  std::array<float, 3> deviation = {255, 255, 255};

  int64_t values() const { return samples * channels * positions; }
};

enum class Activation : uint8_t {
  kRelu,
  kTanh,
  kSigmoid,
  kGelu,
  kSilu,
  kRelu6,
  kHardswish,
  kHardsigmoid
};

// Whether the backward pass reads the function's argument. For the others it reads the result.
inline constexpr bool SlopeNeedsInput(Activation kind) { return kind > Activation::kSigmoid; }

// Takes [outer, length, inner] to [outer, length * factor, inner], by repeating each place or by
// interpolating as PyTorch does without align_corners.
struct StretchSpec {
  // A new place has `share` of the second old one, and the rest of the first.
  struct Taps {
    int64_t first;
    int64_t second;
    float share;
  };

  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  int64_t factor = 1;
  bool is_linear = false;

  constexpr int64_t new_length() const { return length * factor; }
  constexpr Taps TapsOf(int64_t place) const {
    if (!is_linear) return {place / factor, place / factor, 0};
    const int64_t halves = 2 * place + 1 > factor ? 2 * place + 1 - factor : 0;
    const int64_t first = halves / (2 * factor);
    return {first, first + 1 < length ? first + 1 : first,
            static_cast<float>(halves % (2 * factor)) / static_cast<float>(2 * factor)};
  }
};

// [samples, steps, width], from step `first_step` on, of sequences with int32 `lengths`.
struct Ragged {
  int64_t samples = 0;
  int64_t steps = 0;
  int64_t width = 0;
  int64_t first_step = 0;
  DevicePtr lengths;
};

// `x` is [batch, positions, channels]. BatchNorm has statistics for each channel, LayerNorm for
// each of the batch * positions rows. `scale` and `shift` are [channels].
struct Normalization {
  int64_t batch = 1;
  int64_t positions = 1;
  int64_t channels = 1;
  float epsilon = 0;
  DevicePtr x;
  DevicePtr scale;
  DevicePtr shift;
  DevicePtr mean;
  DevicePtr variance;  // Biased.
  // A BatchNorm may go on to add an array like `x`, which its backward pass does not read, and then
  // to apply a ReLU.
  DevicePtr addend;
  bool rectifies = false;

  int64_t rows() const { return batch * positions; }
  // What turns a BatchNorm's statistics into sums over the samples, which the servers divide again.
  // The variance also loses its bias; a single value has no spread to correct.
  float mean_weight() const { return static_cast<float>(batch); }
  float variance_weight() const {
    const auto values = static_cast<double>(rows());
    return static_cast<float>(static_cast<double>(batch) * values / (values > 1 ? values - 1 : 1));
  }
};

struct NormalizationGradients {
  DevicePtr dy;
  DevicePtr dx;
  DevicePtr dscale;
  DevicePtr dshift;
  DevicePtr y;        // Only after both an addend and a ReLU. Else x says where the ReLU is open.
  DevicePtr daddend;  // Null if nobody needs it.
};

// Random values for [samples, width]. Sample i draws from Random(keys[i]).For(salt), so it gets the
// same in any batch. A key is a uint64 in two values.
struct SampleNoise {
  int64_t samples = 0;
  int64_t width = 0;
  DevicePtr keys;
  uint64_t salt = 0;
};

// Rows of a [table_rows, width] table, chosen by `count` int32 ids.
struct Lookup {
  int64_t count = 0;
  int64_t width = 0;
  int64_t table_rows = 0;
  DevicePtr ids;
};

// One time step of a recurrent cell, after its two products. An LSTM's gates are i, f, g, o, a
// GRU's r, z, n; a row has each gate's `hidden` values in turn. States are [rows, hidden].
struct CellStep {
  enum Kind : uint8_t { kLstm, kGru };

  Kind kind = kLstm;
  Activation activation = Activation::kTanh;
  int64_t rows = 0;
  int64_t hidden = 0;
  // Forward: in, the input's product with its bias; out, the gates. Backward: in, the gates; out,
  // the gradient of the input's product.
  DevicePtr gates;
  // Forward: in, the state's product, unread if `h_before` is null. A GRU keeps what it needs
  // there, and its backward pass leaves the gradient of that product. An LSTM's is the one in
  // `gates`.
  DevicePtr state_gates;
  DevicePtr state_bias;
  DevicePtr h_before;  // Null for zeros.
  DevicePtr c_before;  // LSTM. Null for zeros.
  DevicePtr h;
  DevicePtr c;  // LSTM.

  int64_t num_gates() const { return kind == kLstm ? 4 : 3; }
};

// A recurrent cell over a whole sequence, in one direction. An LSTM and a ConvLSTM differ only in
// their two products, which are dense or convolutions.
struct SequenceSpec {
  CellStep::Kind kind = CellStep::kLstm;
  Activation activation = Activation::kTanh;
  int64_t batch = 1;
  int64_t steps = 1;
  bool reverse = false;
  ConvSpec from_input;  // Of one step of one sample.
  ConvSpec from_state;
  bool is_ragged = false;  // It has lengths. The states stand still beyond a sample's end.
};

// The arrays of a sequence, or their gradients. Gates are stacked as in PyTorch.
struct SequenceArrays {
  DevicePtr x;   // [batch, steps, positions, channels]
  DevicePtr h0;  // [batch, positions, hidden], or null for zeros.
  DevicePtr c0;
  DevicePtr y;  // Every step's h, laid out like x.
  DevicePtr last_h;
  DevicePtr last_c;
  DevicePtr input_weights;
  DevicePtr state_weights;
  DevicePtr input_bias;
  DevicePtr state_bias;
  DevicePtr state;    // The back end's own, from the forward pass to the backward one.
  DevicePtr lengths;  // int32, if it is ragged.
};

// A loss or a metric of `prediction`, [rows, width].
struct Score {
  enum Kind : uint8_t {
    kCrossEntropy,  // Of logits. `target` is an int32 class for each row.
    kTopK,          // 1 if that class is among the first k; a tie goes to the lower class.
    // For the rest `target` is like `prediction`, and every value is a term.
    kBinaryCrossEntropy,  // Of logits.
    kBinaryAccuracy,
    kSquaredError,
    kAbsoluteError,
  };

  Kind kind = kCrossEntropy;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t k = 1;
  int64_t terms_per_sample = 1;  // The sum, and its gradient, are divided by this.
  DevicePtr prediction;
  DevicePtr target;
  DevicePtr weights;  // Null, or a factor for each term. With 0 a real target may be NaN.
};

}  // namespace lockstep
