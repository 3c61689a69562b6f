#include "scheduler/recorder.h"

#include <atomic>

#include "absl/base/thread_annotations.h"
#include "base/clock.h"
#include "base/host.h"
#include "job/run_folder.h"
#include "scheduler/archive.h"
#include "scheduler/results.h"

namespace lockstep {

// Only the thread of `work_` uses it, except for the news and what it owes.
class Recorder::Files {
 public:
  Files(const proto::Job& job, TraceWriter::Start trace_start, std::optional<AppendFile> log_file)
      : folder_(job.out()),
        log_file_(std::move(log_file)),
        metrics_(folder_),
        archive_(std::in_place, FileSystem::Real(), folder_) {
    if (job.trace()) trace_.emplace(folder_, trace_start);
  }

  void WatchStartingWeights(const std::string& path) { archive_->WatchStartingWeights(path); }

  // `now` is when the core made them.
  void Record(const SchedulerEffects& effects, absl::Time now) {
    if (!archive_) return;
    WriteMetrics(effects);
    for (const SchedulerEffects::DiskWork& work : effects.disk) {
      // The epochs before a checkpoint never run again, so it must not come before their lines.
      if (std::holds_alternative<SchedulerEffects::Commit>(work)) archive_->Veto(metrics_.Flush());
      DiskResult result = archive_->Do(work);
      const std::scoped_lock lock(mutex_);
      news_.results.push_back(std::move(result));
      has_news_.Raise();
    }
    owes_metrics_ = metrics_.has_unwritten();
    if (!trace_) return;
    absl::Status traced;
    for (const auto& spans : effects.spans) traced.Update(trace_->Add(spans, now));
    for (const auto& line : effects.lines) traced.Update(trace_->AddLine(line.text, now));
    if (!traced.ok()) Warn(absl::StrCat(traced.message(), "; the trace ends here"));
  }

  void Log(const std::string& line) const { log_file_->Append(line + "\n").IgnoreError(); }

  void Close() {
    archive_.reset();
    trace_.reset();
  }

  void Warn(std::string text) {
    const std::scoped_lock lock(mutex_);
    news_.warnings.push_back(std::move(text));
    has_news_.Raise();
  }

  int fd() const { return has_news_.fd(); }
  bool owes_metrics() const { return owes_metrics_; }

  News TakeNews() {
    const std::scoped_lock lock(mutex_);
    if (!news_.results.empty() || !news_.warnings.empty()) has_news_.Clear();
    return std::exchange(news_, {});
  }

 private:
  // A full disk must not end a job that may yet find room for its model.
  void WriteMetrics(const SchedulerEffects& effects) {
    absl::Status status;
    if (effects.resumes_at_epoch) status = CutMetricsAt(folder_, *effects.resumes_at_epoch);
    for (const auto& scalars : effects.scalars) status.Update(metrics_.WriteScalars(scalars));
    for (const Figures& epoch : effects.epochs) status.Update(metrics_.WriteEpoch(epoch));
    if (!status.ok() && !std::exchange(warned_of_metrics_, true))
      Warn(absl::StrCat(
          status.message(),
          "; training goes on, and metrics.jsonl gets its lines once it can be written"));
  }

  const std::string folder_;
  const std::optional<AppendFile> log_file_;
  MetricsWriter metrics_;
  bool warned_of_metrics_ = false;
  std::optional<Archive> archive_;
  std::optional<TraceWriter> trace_;

  std::atomic<bool> owes_metrics_ = false;
  Wakeup has_news_;
  std::mutex mutex_;
  News news_ ABSL_GUARDED_BY(mutex_);
};

Recorder::Recorder(const proto::Job& job, TraceWriter::Start trace_start,
                   std::optional<AppendFile> log_file)
    : folder_(job.out()),
      traces_(job.trace()),
      logs_(log_file.has_value()),
      files_(std::make_shared<Files>(job, trace_start, std::move(log_file))) {
  if (!job.init_from().empty())
    work_.Add([files = files_, path = job.init_from()] { files->WatchStartingWeights(path); });
}

bool Recorder::HasRoom() {
  constexpr size_t kMostTasks = 1 << 14;
  if (work_.size() < kMostTasks) return true;
  if (!std::exchange(has_overflowed_, true))
    files_->Warn(
        "the disk of " + folder_ +
        " is so far behind that TensorBoard's events, the trace and the log's file get gaps");
  return false;
}

void Recorder::Record(SchedulerEffects& effects) {
  SchedulerEffects kept = {.resumes_at_epoch = effects.resumes_at_epoch,
                           .epochs = std::move(effects.epochs),
                           .disk = std::move(effects.disk)};
  const bool has_extras =
      !effects.scalars.empty() || (traces_ && !(effects.spans.empty() && effects.lines.empty()));
  if (has_extras && HasRoom()) {
    kept.lines = effects.lines;
    kept.scalars = std::move(effects.scalars);
    kept.spans = std::move(effects.spans);
  } else if (!kept.resumes_at_epoch && kept.epochs.empty() && kept.disk.empty()) {
    return;
  }
  work_.Add(
      [files = files_, kept = std::move(kept), now = MonotonicNow()] { files->Record(kept, now); });
}

void Recorder::Log(std::string line) {
  if (logs_ && HasRoom()) work_.Add([files = files_, line = std::move(line)] { files->Log(line); });
}

void Recorder::WriteStatus(proto::JobStatus status) {
  if (statuses_.size() > 0 && !status.has_outcome()) return;
  statuses_.Add([folder = folder_, status = std::move(status)] {
    WriteJobStatus(folder, status).IgnoreError();  // Training can do without it.
  });
}

void Recorder::Close(proto::JobStatus status) {
  WriteStatus(std::move(status));
  work_.Add([files = files_] { files->Close(); });
}

bool Recorder::has_written_all() const { return work_.size() == 0 && !files_->owes_metrics(); }

int Recorder::fd() const { return files_->fd(); }

Recorder::News Recorder::TakeNews() { return files_->TakeNews(); }

}  // namespace lockstep
