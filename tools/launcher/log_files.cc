#include "tools/launcher/log_files.h"

#include <map>

#include "absl/base/thread_annotations.h"
#include "base/file.h"
#include "base/text.h"

namespace lockstep {

struct LogFiles::State {
  struct Unwritten {
    std::string text;
    int64_t left_out = 0;  // Bytes that came after it.
  };

  void Write(const std::string& name) {
    std::unique_lock lock(mutex);
    auto [text, left_out] = std::move(unwritten.extract(name).mapped());
    unwritten_bytes -= text.size();
    lock.unlock();
    if (left_out > 0)
      absl::StrAppend(&text, "\n(", BytesText(left_out),
                      " left out here: the disk was too slow)\n");
    const absl::Status status = [&]() -> absl::Status {
      if (Exists(folder) && !Exists(folder + "/" + name)) files.erase(name);  // It was deleted.
      if (!files.contains(name)) {
        ASSIGN_OR_RETURN(AppendFile file, AppendFile::Open(folder + "/" + name));
        files.emplace(name, std::move(file));
      }
      return files.at(name).Append(text);
    }();
    lock.lock();
    problem.Update(status);
  }

  const std::string folder;
  std::map<std::string, AppendFile> files;  // Only the writing thread uses them.

  std::mutex mutex;
  std::map<std::string, Unwritten> unwritten ABSL_GUARDED_BY(mutex);  // Each has a task waiting.
  size_t unwritten_bytes ABSL_GUARDED_BY(mutex) = 0;
  absl::Status problem ABSL_GUARDED_BY(mutex);
  bool has_told_problem ABSL_GUARDED_BY(mutex) = false;
};

LogFiles::LogFiles(std::string folder) : state_(std::make_shared<State>(std::move(folder))) {}

void LogFiles::Append(const std::string& name, std::string_view text) {
  constexpr size_t kMostUnwrittenBytes = 64 << 20;
  const std::scoped_lock lock(state_->mutex);
  const auto [entry, is_new] = state_->unwritten.try_emplace(name);
  if (entry->second.left_out > 0 || state_->unwritten_bytes > kMostUnwrittenBytes) {
    entry->second.left_out += std::ssize(text);
    state_->problem.Update(
        Failure("the disk of ", state_->folder, " is too slow, so the logs get gaps"));
  } else {
    entry->second.text += text;
    state_->unwritten_bytes += text.size();
  }
  if (is_new) writes_.Add([state = state_, name] { state->Write(name); });
}

std::optional<std::string> LogFiles::TakeProblem() {
  const std::scoped_lock lock(state_->mutex);
  if (state_->problem.ok() || std::exchange(state_->has_told_problem, true)) return std::nullopt;
  return std::string(state_->problem.message());
}

}  // namespace lockstep
