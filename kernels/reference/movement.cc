#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/reference/reference.h"
#include "kernels/reference/widened.h"

namespace lockstep {

void ReferenceKernels::Fill(int64_t count, float value, DevicePtr to) {
  std::fill_n(to.as(), count, value);
}

void ReferenceKernels::CopyRows(int64_t rows, int64_t width, DevicePtr from, int64_t from_stride,
                                DevicePtr to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(to.as() + row * to_stride, from.as() + row * from_stride, width * sizeof(float));
  }
}

void ReferenceKernels::Transpose(int64_t outer, int64_t a, int64_t b, int64_t inner, DevicePtr from,
                                 DevicePtr to) {
  for (int64_t o = 0; o < outer; ++o) {
    const float* source = from.as() + o * a * b * inner;
    float* target = to.as() + o * a * b * inner;
    for (int64_t i = 0; i < a; ++i) {
      if (inner == 1) {
        for (int64_t j = 0; j < b; ++j) target[j * a + i] = source[i * b + j];
      } else {
        for (int64_t j = 0; j < b; ++j)
          std::copy_n(source + (i * b + j) * inner, inner, target + (j * a + i) * inner);
      }
    }
  }
}

void ReferenceKernels::Add(int64_t count, DevicePtr a, DevicePtr b, DevicePtr sum) {
  if (sum.is_bfloat16()) {
    Widened wide(*this);
    Add(count, wide.In(a, count), wide.In(b, count), wide.Out(sum, count));
    return;
  }
  for (int64_t i = 0; i < count; ++i) sum.as()[i] = a.as()[i] + b.as()[i];
}

void ReferenceKernels::Multiply(int64_t count, DevicePtr a, DevicePtr b, DevicePtr product) {
  for (int64_t i = 0; i < count; ++i) product.as()[i] = a.as()[i] * b.as()[i];
}

void ReferenceKernels::Scale(int64_t count, float factor, DevicePtr from, DevicePtr to) {
  for (int64_t i = 0; i < count; ++i) to.as()[i] = factor * from.as()[i];
}

void ReferenceKernels::Round(int64_t count, DevicePtr from, DevicePtr to) {
  for (int64_t i = 0; i < count; ++i) {
    const Bfloat16 value = from.is_bfloat16() ? from.as<Bfloat16>()[i] : Bfloat16::Of(from.as()[i]);
    if (to.is_bfloat16()) {
      to.as<Bfloat16>()[i] = value;
    } else {
      to.as()[i] = value;
    }
  }
}

void ReferenceKernels::NormalizeBytes(const ByteScaling& scaling, DevicePtr bytes, DevicePtr to) {
  const int64_t positions = scaling.positions;
  for (int64_t plane = 0; plane < scaling.samples * scaling.channels; ++plane) {
    const uint8_t* __restrict pixels = bytes.as<uint8_t>() + plane * positions;
    float* __restrict values = to.as() + plane * positions;
    const float mean = scaling.mean[plane % scaling.channels];
    const float deviation = scaling.deviation[plane % scaling.channels];
    for (int64_t i = 0; i < positions; ++i)
      values[i] = (static_cast<float>(pixels[i]) - mean) / deviation;
  }
}

void ReferenceKernels::SumRows(int64_t rows, int64_t width, DevicePtr from, DevicePtr sums) {
  if (from.is_bfloat16()) {
    Widened wide(*this);
    SumRows(rows, width, wide.In(from, rows * width), sums);
    return;
  }
  std::vector<double> totals(width);
  for (int64_t i = 0; i < rows * width; ++i) totals[i % width] += from.as()[i];
  std::ranges::copy(totals, sums.as());
}

void ReferenceKernels::Gather(const Lookup& lookup, DevicePtr table, DevicePtr y) {
  for (int64_t i = 0; i < lookup.count; ++i) {
    std::copy_n(table.as() + lookup.ids.as<int32_t>()[i] * lookup.width, lookup.width,
                y.as() + i * lookup.width);
  }
}

void ReferenceKernels::Scatter(const Lookup& lookup, DevicePtr dy, DevicePtr dtable) {
  Fill(lookup.table_rows * lookup.width, 0, dtable);
  for (int64_t i = 0; i < lookup.count; ++i) {
    const DevicePtr row = dtable + lookup.ids.as<int32_t>()[i] * lookup.width;
    Add(lookup.width, row, dy + i * lookup.width, row);
  }
}

}  // namespace lockstep
