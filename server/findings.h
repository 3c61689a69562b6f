#pragma once

#include "kvstore/layout.h"
#include "proto/control.pb.h"
#include "server/round.h"

namespace lockstep {

// What the scheduler is told about a complete round.

// Of the round of chunk 0, whose new values are `values`.
proto::StepReport ReportOf(const Layout& layout, const Round& round, std::span<const float> values,
                           double usual_rate);

// Names the step, the tensor and, if one sent it, the worker.
proto::Outcome NotFinite(const Layout& layout, int chunk, const Round& round, int tensor);

}  // namespace lockstep
