// The transforms of Winograd's method, at the points 0, +-a, +-b and infinity. It is compiled once
// for each instruction set.

#if defined(LOCKSTEP_WINOGRAD_POINTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_WINOGRAD_POINTS_INL_H
#undef LOCKSTEP_WINOGRAD_POINTS_INL_H
#else
#define LOCKSTEP_WINOGRAD_POINTS_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

inline constexpr int kSide = 6;
inline constexpr int kPoints = kSide * kSide;
// Points near each other's inverse round less than 1 and 2 do, and the powers of these are exact.
inline constexpr float kA = 0.625F;
inline constexpr float kB = 1.5F;

template <int kCount>
using Line = std::array<Vector, kCount>;

constexpr float Power(float base, int exponent) {
  return exponent == 0 ? 1 : base * Power(base, exponent - 1);
}

// For inputs: each point's Lagrange polynomial, with the inputs in place of the powers.
struct Spread {
  static constexpr int kFrom = kSide;
  static constexpr int kTo = kSide;

  static HWY_INLINE Line<kTo> Apply(const Line<kFrom>& x) {
    constexpr float kProduct = kA * kA * kB * kB;
    constexpr float kSum = kA * kA + kB * kB;
    Line<kTo> to;
    to[0] = hn::MulAdd(All(1 / kProduct), hn::NegMulAdd(All(kSum), x[2], x[4]), x[0]);
    AtBothSigns(x, kA, kB, to[1], to[2]);
    AtBothSigns(x, kB, kA, to[3], to[4]);
    to[5] = hn::MulAdd(All(kProduct), x[1], hn::NegMulAdd(All(kSum), x[3], x[5]));
    return to;
  }

  static HWY_INLINE void AtBothSigns(const Line<kFrom>& x, float point, float other, Vector& plus,
                                     Vector& minus) {
    const float scale = 1 / (2 * point * point * (point * point - other * other));
    const Vector even = hn::Mul(All(scale), hn::NegMulAdd(All(other * other), x[2], x[4]));
    const Vector odd = hn::NegMulAdd(All(other * other), x[1], x[3]);
    plus = hn::MulAdd(All(scale * point), odd, even);
    minus = hn::NegMulAdd(All(scale * point), odd, even);
  }
};

// For taps, and the outputs' gradients: the polynomial that has them as coefficients.
template <int kCount>
struct Evaluate {
  static constexpr int kFrom = kCount;
  static constexpr int kTo = kSide;

  static HWY_INLINE Line<kTo> Apply(const Line<kFrom>& x) {
    Line<kTo> to;
    to[0] = x[0];
    AtBothSigns(x, kA, to[1], to[2]);
    AtBothSigns(x, kB, to[3], to[4]);
    to[5] = x[kCount - 1];
    return to;
  }

  static HWY_INLINE void AtBothSigns(const Line<kFrom>& x, float point, Vector& plus,
                                     Vector& minus) {
    Line<2> sums = {x[0], x[1]};
#pragma GCC unroll 3
    for (int i = 2; i < kCount; ++i)
      sums[i % 2] = hn::MulAdd(All(i < 4 ? point * point : Power(point, 4)), x[i], sums[i % 2]);
    plus = hn::MulAdd(All(point), sums[1], sums[0]);
    minus = hn::NegMulAdd(All(point), sums[1], sums[0]);
  }
};

// For outputs, and the taps' gradients: the transpose of Evaluate.
template <int kCount>
struct Collect {
  static constexpr int kFrom = kSide;
  static constexpr int kTo = kCount;

  static HWY_INLINE Line<kTo> Apply(const Line<kFrom>& x) {
    constexpr std::array kPowersOfA = {1.0F, kA, Power(kA, 2), Power(kA, 3), Power(kA, 4)};
    constexpr std::array kPowersOfB = {1.0F, kB, Power(kB, 2), Power(kB, 3), Power(kB, 4)};
    const Line<2> at_a = {hn::Add(x[1], x[2]), hn::Sub(x[1], x[2])};
    const Line<2> at_b = {hn::Add(x[3], x[4]), hn::Sub(x[3], x[4])};
    Line<kTo> to;
    to[0] = hn::Add(hn::Add(at_a[0], at_b[0]), x[0]);
#pragma GCC unroll 4
    for (int i = 1; i < kCount; ++i) {
      to[i] = hn::MulAdd(All(kPowersOfA[i]), at_a[i % 2], hn::Mul(All(kPowersOfB[i]), at_b[i % 2]));
    }
    to[kCount - 1] = hn::Add(to[kCount - 1], x[5]);
    return to;
  }
};

// Applies a transform along both axes of a square: `read(row, column)`, `write(row, column,
// value)`.
template <typename Transform, typename Read, typename Write>
HWY_INLINE void OnSquare(const Read& read, const Write& write) {
  std::array<Line<Transform::kTo>, Transform::kFrom> half;
  Line<Transform::kFrom> line;
#pragma GCC unroll 6
  for (int row = 0; row < Transform::kFrom; ++row) {
#pragma GCC unroll 6
    for (int column = 0; column < Transform::kFrom; ++column) line[column] = read(row, column);
    half[row] = Transform::Apply(line);
  }
#pragma GCC unroll 6
  for (int column = 0; column < Transform::kTo; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kFrom; ++row) line[row] = half[row][column];
    const Line<Transform::kTo> result = Transform::Apply(line);
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kTo; ++row) write(row, column, result[row]);
  }
}

// The sum of the magnitudes at a square's points, or NaN if one is not finite. The rounding errors
// of all its results are up to about 3e-8 of that, and an ordinary result is 2e-2 of it. What has
// cancelled over the channels does not show in it.
template <typename Read>
HWY_INLINE Vector SizeOfPoints(const Read& read) {
  std::array<Vector, kSide> sums;
#pragma GCC unroll 36
  for (int i = 0; i < kPoints; ++i) {
    const Vector magnitude = hn::Abs(read(i / kSide, i % kSide));
    sums[i % kSide] = i < kSide ? magnitude : hn::Add(sums[i % kSide], magnitude);
  }
  const Vector size = hn::Add(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])),
                              hn::Add(sums[4], sums[5]));
  return hn::MulAdd(size, All(0), size);
}

// 1 in the lanes where `result` is below `least`, or either is a NaN, and else 0.
HWY_INLINE Vector IsBelow(Vector result, Vector least) {
  return hn::IfThenZeroElse(hn::Ge(hn::Abs(result), least), All(1));
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
