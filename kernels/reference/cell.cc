#include "kernels/reference/activation.h"
#include "kernels/reference/reference.h"

namespace lockstep {
namespace {

// One hidden value of one row, with its gates.
struct Unit {
  int64_t GateAt(int64_t gate) const {
    return (at / step.hidden * step.num_gates() + gate) * step.hidden + at % step.hidden;
  }
  double Gate(int64_t gate) const { return step.gates.as()[GateAt(gate)]; }
  void SetGate(DevicePtr gates, int64_t gate, double value) const {
    gates.as()[GateAt(gate)] = static_cast<float>(value);
  }
  double FromState(int64_t gate) const {
    return (step.h_before ? double{step.state_gates.as()[GateAt(gate)]} : 0) +
           step.state_bias.as()[gate * step.hidden + at % step.hidden];
  }
  double Read(DevicePtr state) const { return state ? state.as()[at] : 0; }
  void Write(DevicePtr state, double value) const { state.as()[at] = static_cast<float>(value); }

  const CellStep& step;
  int64_t at;
};

void LstmForward(const CellStep& step, const Unit& unit) {
  for (int gate = 0; gate < 4; ++gate) {
    unit.SetGate(step.gates, gate,
                 Activated(gate == 2 ? step.activation : Activation::kSigmoid,
                           unit.Gate(gate) + unit.FromState(gate)));
  }
  const double c = unit.Gate(1) * unit.Read(step.c_before) + unit.Gate(0) * unit.Gate(2);
  unit.Write(step.c, c);
  unit.Write(step.h, unit.Gate(3) * Activated(step.activation, c));
}

void LstmBackward(const CellStep& step, const Unit& unit, double dh, DevicePtr carry) {
  const double i = unit.Gate(0);
  const double f = unit.Gate(1);
  const double g = unit.Gate(2);
  const double o = unit.Gate(3);
  const double squashed = Activated(step.activation, unit.Read(step.c));
  const double dc = unit.Read(carry) + dh * o * SlopeAt(step.activation, squashed);
  unit.SetGate(step.gates, 0, dc * g * i * (1 - i));
  unit.SetGate(step.gates, 1, dc * unit.Read(step.c_before) * f * (1 - f));
  unit.SetGate(step.gates, 2, dc * i * SlopeAt(step.activation, g));
  unit.SetGate(step.gates, 3, dh * squashed * o * (1 - o));
  unit.Write(carry, dc * f);
}

void GruForward(const CellStep& step, const Unit& unit) {
  for (int gate = 0; gate < 2; ++gate)
    unit.SetGate(step.gates, gate, Sigmoid(unit.Gate(gate) + unit.FromState(gate)));
  const double from_state = unit.FromState(2);
  unit.SetGate(step.state_gates, 2, from_state);
  unit.SetGate(step.gates, 2, Activated(step.activation, unit.Gate(2) + unit.Gate(0) * from_state));
  unit.Write(step.h, (1 - unit.Gate(1)) * unit.Gate(2) + unit.Gate(1) * unit.Read(step.h_before));
}

void GruBackward(const CellStep& step, const Unit& unit, double dh, DevicePtr carry) {
  const double r = unit.Gate(0);
  const double z = unit.Gate(1);
  const double n = unit.Gate(2);
  const double dn = dh * (1 - z) * SlopeAt(step.activation, n);
  const double dr = dn * step.state_gates.as()[unit.GateAt(2)] * r * (1 - r);
  const double dz = dh * (unit.Read(step.h_before) - n) * z * (1 - z);
  for (const DevicePtr gates : {step.gates, step.state_gates}) {
    unit.SetGate(gates, 0, dr);
    unit.SetGate(gates, 1, dz);
  }
  unit.SetGate(step.gates, 2, dn);
  unit.SetGate(step.state_gates, 2, dn * r);
  unit.Write(carry, dh * z);
}

}  // namespace

void ReferenceKernels::Cell(const CellStep& step) {
  for (int64_t at = 0; at < step.rows * step.hidden; ++at) {
    (step.kind == CellStep::kLstm ? LstmForward : GruForward)(step, {step, at});
  }
}

void ReferenceKernels::CellBackward(const CellStep& step, DevicePtr dh, DevicePtr carry) {
  for (int64_t at = 0; at < step.rows * step.hidden; ++at) {
    (step.kind == CellStep::kLstm ? LstmBackward : GruBackward)(step, {step, at}, dh.as()[at],
                                                                carry);
  }
}

}  // namespace lockstep
