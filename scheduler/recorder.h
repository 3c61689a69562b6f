#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/task_queue.h"
#include "proto/status.pb.h"
#include "scheduler/effects.h"
#include "scheduler/trace.h"

namespace lockstep {

// Does all of the scheduler's work in the run's folder, on threads of its own. No call waits for
// the disk.
class Recorder {
 public:
  struct News {
    std::vector<DiskResult> results;
    std::vector<std::string> warnings;
  };

  // Without a launcher to keep the log, it goes to `log_file`.
  Recorder(const proto::Job& job, TraceWriter::Start trace_start,
           std::optional<AppendFile> log_file);

  void Record(SchedulerEffects& effects);  // Takes what is for the disk out of them.
  void Log(std::string line);
  void WriteStatus(proto::JobStatus status);  // Skipped while the one before is being written.
  // Writes the last status, ends the trace, and drops an unfinished checkpoint.
  void Close(proto::JobStatus status);
  bool is_idle() const { return work_.size() + statuses_.size() == 0; }
  bool has_written_all() const;  // Of the log and the metrics.

  int fd() const;  // Readable when there is news.
  News TakeNews();

 private:
  class Files;

  // For what the job can do without. The core bounds the rest.
  bool HasRoom();

  const std::string folder_;
  const bool traces_;
  const bool logs_;
  const std::shared_ptr<Files> files_;
  bool has_overflowed_ = false;
  TaskQueue work_;
  TaskQueue statuses_;  // Apart, so that they go on during a long checkpoint.
};

}  // namespace lockstep
