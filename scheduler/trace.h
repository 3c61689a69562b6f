#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/file.h"
#include "scheduler/effects.h"

namespace lockstep {

// Writes the nodes' spans as Chrome's trace events, which Perfetto opens, on the scheduler's clock.
// A file that lacks its last bracket, as after a crash, opens too.
class TraceWriter {
 public:
  struct Start {
    absl::Time time;    // Of the job.
    int takeovers = 0;  // After one, the file goes on with new tracks.
  };

  TraceWriter(const std::string& folder, Start start)
      : path_(folder + "/trace.json"), start_(start.time), takeovers_(start.takeovers) {}
  TraceWriter(const TraceWriter&) = delete;
  ~TraceWriter();

  // `now` is when they arrived. Both fail once, when the file is full or cannot be written.
  absl::Status Add(const SchedulerEffects::Spans& spans, absl::Time now);
  absl::Status AddLine(const std::string& text, absl::Time now);

 private:
  struct Track {
    int id = 0;
    // Its clock plus this is the trace's. The message that took least long says it best.
    int64_t offset = INT64_MAX;
    int64_t end = 0;
  };

  Track& TrackOf(const std::string& name, std::string& events);
  absl::Status OpenEarlierFile();
  absl::Status Append(const std::string& events);

  const std::string path_;
  const absl::Time start_;
  const int takeovers_;
  std::optional<AppendFile> file_;
  int64_t bytes_ = 0;
  bool has_failed_ = false;
  std::map<std::string, Track> tracks_;
};

}  // namespace lockstep
