// The inner loop of Lockstep's own convolutions: a matrix times a panel of a few columns.

#pragma once

#include <cstdint>

namespace lockstep {

// A panel is this many vectors wide.
inline constexpr int64_t kPanelVectors = 2;

// c[row] = the sum over `runs` x `steps` of a[run, step, row] * b[run, step], plus addend[row].
//
// A row of b, of c and of the addend has `columns` values, and is read and written up to the end of
// its last vector. Rows of c are written in their order, so each may overlap the next.
struct PanelProduct {
  int64_t rows = 0;
  int64_t columns = 0;  // Those past a panel's width are left out.
  int64_t runs = 1;
  int64_t steps = 0;

  // Each pointer is followed by its strides.
  const float* a = nullptr;
  int64_t a_run = 0;
  int64_t a_step = 0;
  int64_t a_row = 0;
  const float* b = nullptr;
  int64_t b_run = 0;
  int64_t b_step = 0;
  float* c = nullptr;
  int64_t c_row = 0;
  const float* addend = nullptr;  // It may be null, or c.
  int64_t addend_row = 0;
};

void Multiply(const PanelProduct& product);

// The floats in one of this processor's vectors.
int64_t VectorLanes();

}  // namespace lockstep
