#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/safetensors.h"
#include "base/text.h"
#include "net/protocol.h"
#include "proto/control.pb.h"

namespace lockstep {

// What the scheduler's core wants done. The driver carries it out.
struct SchedulerEffects {
  enum class Severity : uint8_t { kInfo, kWarning, kError };

  struct Message {
    std::string peer;
    proto::Control control;
    Bytes payload;
  };
  struct Line {
    Severity severity;
    std::string text;
  };
  struct Scalars {
    int64_t step = 0;
    Figures figures;
  };

  proto::Control& Send(const std::string& peer, Bytes payload = {}) {
    proto::Control& control =
        messages.emplace_back(peer, proto::Control(), std::move(payload)).control;
    control.set_protocol_version(kProtocolVersion);
    return control;
  }
  template <typename... Parts>
  void Log(const Parts&... parts) {
    lines.push_back({Severity::kInfo, absl::StrCat(parts...)});
  }
  template <typename... Parts>
  void Warn(const Parts&... parts) {
    lines.push_back({Severity::kWarning, absl::StrCat("warning: ", parts...)});
  }

  std::vector<Message> messages;
  std::vector<Line> lines;
  std::vector<Figures> epochs;         // Lines of metrics.jsonl.
  std::vector<Scalars> scalars;        // For TensorBoard.
  std::optional<StoredTensors> model;  // To be saved; the driver then calls Stop.
};

}  // namespace lockstep
