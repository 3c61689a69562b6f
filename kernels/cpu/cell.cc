#include "kernels/cpu/vector_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cell.cc"
#include <hwy/foreach_target.h>
// These two must follow it.
#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector One() { return hn::Set(Floats(), 1); }

// The limit keeps the exponential finite. A NaN passes through, so that it is noticed.
HWY_INLINE Vector Sigmoid(Vector x) {
  const Vector limit = hn::Set(Floats(), 80);
  const Vector y = hn::Div(
      One(), hn::Add(One(), hn::Exp(Floats(), hn::Clamp(hn::Neg(x), hn::Neg(limit), limit))));
  return hn::IfThenElse(hn::IsNaN(x), x, y);
}

HWY_INLINE Vector Activated(Activation kind, Vector x) {
  if (kind == Activation::kRelu) return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(Floats())), x);
  return kind == Activation::kTanh ? hn::Tanh(Floats(), x) : Sigmoid(x);
}

// `gradient` times the derivative, from the function's value `y`.
HWY_INLINE Vector Through(Activation kind, Vector y, Vector gradient) {
  if (kind == Activation::kRelu) return hn::IfThenElseZero(hn::Gt(y, hn::Zero(Floats())), gradient);
  return hn::Mul(gradient, hn::NegMulAdd(y, y, kind == Activation::kTanh ? One() : y));
}

// A vector's worth of one row's hidden values, with their gates.
struct Units {
  HWY_INLINE Vector Read(const float* state) const {
    return state == nullptr ? hn::Zero(Floats())
                            : LoadFirst(state + row * step.hidden + column, count());
  }
  HWY_INLINE void Write(float* state, Vector v) const {
    StoreFirst(v, state + row * step.hidden + column, count());
  }
  HWY_INLINE Vector Gate(DevicePtr gates, int gate) const {
    return LoadFirst(gates.as() + GateAt(gate), count());
  }
  HWY_INLINE void SetGate(DevicePtr gates, int gate, Vector v) const {
    StoreFirst(v, gates.as() + GateAt(gate), count());
  }
  HWY_INLINE Vector FromState(int gate) const {
    const Vector bias = LoadFirst(step.state_bias.as() + gate * step.hidden + column, count());
    return step.h_before ? hn::Add(Gate(step.state_gates, gate), bias) : bias;
  }
  // Activates a gate whose two products simply add up.
  HWY_INLINE Vector Open(int gate, Activation kind = Activation::kSigmoid) const {
    const Vector value = Activated(kind, hn::Add(Gate(step.gates, gate), FromState(gate)));
    SetGate(step.gates, gate, value);
    return value;
  }
  int64_t GateAt(int gate) const { return (row * step.num_gates() + gate) * step.hidden + column; }
  int64_t count() const { return step.hidden - column; }

  const CellStep& step;
  int64_t row;
  int64_t column;
};

HWY_INLINE void LstmForward(const CellStep& step, const Units& units) {
  const Vector kept = hn::Mul(units.Open(1), units.Read(step.c_before.as()));
  const Vector c = hn::MulAdd(units.Open(0), units.Open(2, step.activation), kept);
  units.Write(step.c.as(), c);
  units.Write(step.h.as(), hn::Mul(units.Open(3), Activated(step.activation, c)));
}

HWY_INLINE void GruForward(const CellStep& step, const Units& units) {
  const Vector from_state = units.FromState(2);
  const Vector n =
      Activated(step.activation, hn::MulAdd(units.Open(0), from_state, units.Gate(step.gates, 2)));
  units.SetGate(step.state_gates, 2, from_state);
  units.SetGate(step.gates, 2, n);
  units.Write(step.h.as(),
              hn::MulAdd(units.Open(1), hn::Sub(units.Read(step.h_before.as()), n), n));
}

HWY_INLINE void LstmBackward(const CellStep& step, const Units& units, Vector dh, float* carry) {
  const Vector i = units.Gate(step.gates, 0);
  const Vector f = units.Gate(step.gates, 1);
  const Vector g = units.Gate(step.gates, 2);
  const Vector o = units.Gate(step.gates, 3);
  const Vector squashed = Activated(step.activation, units.Read(step.c.as()));
  const Vector dc = hn::Add(units.Read(carry), Through(step.activation, squashed, hn::Mul(dh, o)));
  units.SetGate(step.gates, 0, Through(Activation::kSigmoid, i, hn::Mul(dc, g)));
  units.SetGate(step.gates, 1,
                Through(Activation::kSigmoid, f, hn::Mul(dc, units.Read(step.c_before.as()))));
  units.SetGate(step.gates, 2, Through(step.activation, g, hn::Mul(dc, i)));
  units.SetGate(step.gates, 3, Through(Activation::kSigmoid, o, hn::Mul(dh, squashed)));
  units.Write(carry, hn::Mul(dc, f));
}

HWY_INLINE void GruBackward(const CellStep& step, const Units& units, Vector dh, float* carry) {
  const Vector r = units.Gate(step.gates, 0);
  const Vector z = units.Gate(step.gates, 1);
  const Vector n = units.Gate(step.gates, 2);
  const Vector dn = Through(step.activation, n, hn::NegMulAdd(dh, z, dh));
  const Vector dr = Through(Activation::kSigmoid, r, hn::Mul(dn, units.Gate(step.state_gates, 2)));
  const Vector dz =
      Through(Activation::kSigmoid, z, hn::Mul(dh, hn::Sub(units.Read(step.h_before.as()), n)));
  for (const DevicePtr gates : {step.gates, step.state_gates}) {
    units.SetGate(gates, 0, dr);
    units.SetGate(gates, 1, dz);
  }
  units.SetGate(step.gates, 2, dn);
  units.SetGate(step.state_gates, 2, hn::Mul(dn, r));
  units.Write(carry, hn::Mul(dh, z));
}

}  // namespace

// Forward if `dh` is null. `step` is a copy, so that the compiler knows that no store changes it.
void CellRows(const CellStep step, int64_t first_row, int64_t end_row, const float* dh,
              float* carry) {
  const bool is_lstm = step.kind == CellStep::kLstm;
  for (int64_t row = first_row; row < end_row; ++row) {
    for (int64_t column = 0; column < step.hidden; column += hn::Lanes(Floats())) {
      const Units units = {step, row, column};
      if (dh == nullptr) {
        is_lstm ? LstmForward(step, units) : GruForward(step, units);
      } else {
        is_lstm ? LstmBackward(step, units, units.Read(dh), carry)
                : GruBackward(step, units, units.Read(dh), carry);
      }
    }
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(CellRows);

void VectorCell(const CellStep& step, Range rows, const float* dh, float* carry) {
  HWY_DYNAMIC_DISPATCH(CellRows)(step, rows.begin, rows.end, dh, carry);
}

}  // namespace lockstep
#endif
