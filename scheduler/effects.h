#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/text.h"
#include "checkpoint/writer.h"
#include "scheduler/snapshot.h"

namespace lockstep {

// What the scheduler's core wants done. The driver carries it out.
struct SchedulerEffects {
  enum class Severity : uint8_t { kInfo, kWarning, kError };

  struct Message {
    void Serialize(Snapshot& snapshot) {
      snapshot(peer, control);
      snapshot.SizeOnly(payload);
    }

    std::string peer;
    proto::Control control;
    Bytes payload;
  };
  struct Line {
    Severity severity = Severity::kInfo;
    std::string text;
    absl::Time time;  // By the wall's clock. The core leaves it out.
  };
  struct Scalars {
    void Serialize(Snapshot& snapshot) { snapshot(step, figures); }

    int64_t step = 0;
    Figures figures;
  };
  struct Spans {
    std::string node;
    uint32_t incarnation = 0;
    proto::Spans spans;
  };

  // Work on checkpoints. It is done in order, and each is answered with a DiskResult.
  struct Begin {
    proto::Manifest manifest;                    // Its step, job and tensors.
    bool has_values = true;                      // Blocks of the manifest's tensors follow.
    std::map<std::string, StoredTensors> files;  // Or else these, by name.
    Metadata of_model;                           // With values.
  };
  struct Write {
    int block = 0;
    Bytes values;
  };
  struct WriteBytes {
    std::string file;
    std::string tensor;
    int64_t offset = 0;
    Bytes bytes;
  };
  struct Share {
    int64_t step = 0;  // Of the checkpoint that has the file.
    std::string file;
  };
  struct Commit {
    proto::Manifest manifest;
    bool is_result = false;
    std::string publishes;  // No checkpoint, but the only file under this name in the run's folder.
    bool is_best = false;
  };
  struct Open {};  // Drop what has been begun, and find the latest checkpoint.
  struct Read {
    uint32_t generation = 0;  // Of the setup or the parcel that wants it.
    int number = 0;           // Of the block or the piece.
    std::shared_ptr<const Checkpoint> source;
    std::function<Bytes(const StoredTensors&)> from_tensors;  // It owns what it uses.
  };
  using DiskWork = std::variant<Begin, Write, WriteBytes, Share, Commit, Open, Read>;

  std::vector<Message> messages;
  std::vector<std::string> dismissed;  // Peers to forget once the messages are sent.
  std::vector<Line> lines;
  std::optional<int> resumes_at_epoch;  // Its line, and later ones, leave metrics.jsonl.
  std::vector<Figures> epochs;          // Lines of metrics.jsonl.
  std::vector<Scalars> scalars;         // For TensorBoard.
  std::vector<Spans> spans;             // For --trace.
  std::vector<DiskWork> disk;
};

// The name by which `peer` calls the cargo port of the scheduler that has made this many takeovers.
inline std::string CargoName(int takeovers, std::string_view peer) {
  return absl::StrCat(takeovers, ":", peer);
}

struct BytesRead {
  void Serialize(Snapshot& snapshot) {
    snapshot(generation, number, status);
    snapshot.SizeOnly(bytes);
  }

  uint32_t generation = 0;
  int number = 0;
  Bytes bytes;
  absl::Status status;
};

// The last three answer a Commit, an Open and a Read. Other work keeps its errors for the Commit.
using DiskResult =
    std::variant<std::monostate, CheckpointWriter::Outcome, FoundCheckpoint, BytesRead>;

// Whether it answers the Commit of what an earlier scheduler had begun, which must be done again.
inline bool WasCutOff(const CheckpointWriter::Outcome& outcome) {
  return absl::IsAborted(outcome.checkpoint);
}

}  // namespace lockstep
