// Kernels that move, add or look up values. An item is one value of the result, unless stated.

#pragma once

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/numbers.h"
#include "kernels/specs.h"

namespace lockstep::cuda {

struct FillKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const { to[i] = value; }

  float value;
  float* to;
};

struct CopyKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const { to[i] = from[i]; }

  const float* from;
  float* to;
};

struct RoundKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const { to.Set(i, Bfloat16::Of(from[i])); }

  Numbers from;
  Numbers to;
};

// Several copies in one launch. The items count through the parts in turn.
struct CopyPartsKernel {
  struct Part {
    int64_t first_item;
    const float* from;
    float* to;
  };

  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    int n = count - 1;
    while (parts[n].first_item > i) --n;
    parts[n].to[i - parts[n].first_item] = parts[n].from[i - parts[n].first_item];
  }

  int count;
  std::array<Part, 16> parts;
};

struct CopyRowsKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    to[i / width * to_stride + i % width] = from[i / width * from_stride + i % width];
  }

  int64_t width, from_stride, to_stride;
  const float* from;
  float* to;
};

struct TransposeKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t in_a = i / inner % a;
    const int64_t in_b = i / (inner * a) % b;
    const int64_t outer = i / (inner * a * b);
    to.Set(i, from[((outer * a + in_a) * b + in_b) * inner + i % inner]);
  }

  int64_t a, b, inner;
  Numbers from;
  Numbers to;
};

// Between [batch, steps, width] and [steps, batch, width], whose steps `reverse` turns round.
struct SwapTimeKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t step = i / width / batch;
    const int64_t at = (i / width % batch * steps + (reverse ? steps - 1 - step : step)) * width;
    if (to_time_first) {
      time_first[i] = batch_first[at + i % width];
    } else {
      batch_first[at + i % width] = time_first[i];
    }
  }

  int64_t batch, steps, width;
  bool reverse, to_time_first;
  float* batch_first;
  float* time_first;
};

// The sum of two slices, of two branches, or with a `period` of a bias and each row.
struct AddKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    sum.Set(i, a[i] + b[period == 0 ? i : i % period]);
  }

  int64_t period;
  Numbers a;
  Numbers b;
  Numbers sum;
};

struct MultiplyKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const { product[i] = a[i] * b[i]; }

  const float* a;
  const float* b;
  float* product;
};

struct StretchKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / spec.inner;
    const StretchSpec::Taps taps = spec.TapsOf(row % spec.new_length());
    const float* line = x + row / spec.new_length() * spec.length * spec.inner + i % spec.inner;
    y[i] = (1 - taps.share) * line[taps.first * spec.inner] +
           taps.share * line[taps.second * spec.inner];
  }

  StretchSpec spec;
  const float* x;
  float* y;
};

// An item gathers from the new places that its old one has a share in, so it needs no atomics.
struct StretchBackwardKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / spec.inner;
    const int64_t old = row % spec.length;
    const float* line = dy + row / spec.length * spec.new_length() * spec.inner + i % spec.inner;
    const int64_t first = spec.is_linear && old > 0 ? old - 1 : old;
    const int64_t last = spec.is_linear && old + 1 < spec.length ? old + 1 : old;
    float sum = 0;
    for (int64_t place = first * spec.factor; place < (last + 1) * spec.factor; ++place) {
      const StretchSpec::Taps taps = spec.TapsOf(place);
      sum += ((taps.first == old ? 1 - taps.share : 0) + (taps.second == old ? taps.share : 0)) *
             line[place * spec.inner];
    }
    dx[i] = sum;
  }

  StretchSpec spec;
  const float* dy;
  float* dx;
};

struct ByLengthKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / width;
    const float* from = first_step + row % steps < lengths[row / steps] ? within : beyond;
    to[i] = from == nullptr ? 0 : from[i];
  }

  int64_t steps, width, first_step;
  const int32_t* lengths;
  const float* within;
  const float* beyond;
  float* to;
};

struct LastStepKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / width;
    if (is_backward) {
      to[i] = row % steps + 1 == lengths[row / steps] ? from[row / steps * width + i % width] : 0;
    } else {
      to[i] = lengths[row] > 0 ? from[(row * steps + lengths[row] - 1) * width + i % width] : 0;
    }
  }

  int64_t steps, width;
  bool is_backward;
  const int32_t* lengths;
  const float* from;
  float* to;
};

struct ScaleKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const { to[i] = factor * from[i]; }

  float factor;
  const float* from;
  float* to;
};

struct NormalizeBytesKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t channel = i / scaling.positions % scaling.channels;
    to[i] = (static_cast<float>(bytes[i]) - scaling.mean[channel]) / scaling.deviation[channel];
  }

  ByteScaling scaling;
  const uint8_t* bytes;
  float* to;
};

struct GatherKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    y[i] = table[ids[i / width] * width + i % width];
  }

  int64_t width;
  const int32_t* ids;
  const float* table;
  float* y;
};

// An item is one column of the rows whose id falls in one bucket. It is the only writer of those
// values, and adds in the order of the ids, so the sum needs no atomics and is always the same.
struct ScatterKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    const auto bucket = static_cast<int32_t>(i / width);
    for (int64_t n = 0; n < count; ++n) {
      if (ids[n] % kBuckets == bucket)
        dtable[ids[n] * width + i % width] += dy[n * width + i % width];
    }
  }

  static constexpr int32_t kBuckets = 256;

  int64_t count, width;
  const int32_t* ids;
  const float* dy;
  float* dtable;
};

// An item is one column of one of `parts` parts: it adds up term(row, column) over every parts-th
// row.
template <typename Term>
struct ColumnSumKernel {
  LOCKSTEP_HOST_DEVICE void operator()(int64_t i) const {
    float sum = 0;
    for (int64_t row = i / width; row < rows; row += parts) sum += term(row, i % width);
    sums[i] = factor * sum;
  }

  Term term;
  int64_t rows, width, parts;
  float factor;
  float* sums;
};

struct StoredTerm {
  LOCKSTEP_HOST_DEVICE float operator()(int64_t row, int64_t column) const {
    return values[row * width + column];
  }

  int64_t width;
  Numbers values;
};

}  // namespace lockstep::cuda
