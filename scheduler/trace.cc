#include "scheduler/trace.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace lockstep {

TraceWriter::~TraceWriter() {
  if (file_) file_->Append("\n]\n").IgnoreError();
}

TraceWriter::Track& TraceWriter::TrackOf(const std::string& name, std::string& events) {
  constexpr int kTracksOfAScheduler = 100'000;
  const auto [entry, is_new] = tracks_.try_emplace(
      name, takeovers_ % 10'000 * kTracksOfAScheduler + static_cast<int>(tracks_.size()) + 1);
  if (is_new)
    absl::StrAppend(&events, ",\n", R"({"ph":"M","name":"process_name","pid":)", entry->second.id,
                    R"(,"args":{"name":")", name, "\"}}");
  return entry->second;
}

absl::Status TraceWriter::Add(const SchedulerEffects::Spans& spans, absl::Time now) {
  const proto::Spans& all = spans.spans;
  std::string events;
  Track& track = TrackOf(
      spans.incarnation > 1 ? absl::StrCat(spans.node, ", start ", spans.incarnation) : spans.node,
      events);
  const auto time = [](int64_t microseconds) {
    return std::clamp<int64_t>(microseconds, 0, int64_t{1} << 60);
  };
  track.offset = std::min(track.offset, absl::ToInt64Microseconds(now - start_) - time(all.now()));
  for (int i = 0; i < std::min({all.starts_size(), all.lengths_size(), all.steps_size(),
                                all.activities_size()});
       ++i) {
    // A better offset must not make spans overlap.
    const int64_t start = std::max(track.end, time(all.starts(i)) + track.offset);
    const int64_t end = time(all.starts(i)) + track.offset + time(all.lengths(i));
    if (end <= start) continue;
    track.end = end;
    absl::StrAppend(&events, ",\n", R"({"ph":"X","name":")",
                    absl::AsciiStrToLower(proto::Heartbeat::Activity_Name(all.activities(i))),
                    R"(","pid":)", track.id, R"(,"tid":)", track.id, R"(,"ts":)", start,
                    R"(,"dur":)", end - start, R"(,"args":{"step":)", all.steps(i), "}}");
  }
  return Append(events);
}

absl::Status TraceWriter::AddLine(const std::string& text, absl::Time now) {
  std::string events;
  const int id = TrackOf("scheduler", events).id;
  const nlohmann::json event = {{"ph", "i"},    {"s", "t"},
                                {"name", text}, {"pid", id},
                                {"tid", id},    {"ts", absl::ToInt64Microseconds(now - start_)}};
  return Append(absl::StrCat(events, ",\n",
                             event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
}

// Its last event may be torn, or followed by the closing bracket.
absl::Status TraceWriter::OpenEarlierFile() {
  ASSIGN_OR_RETURN(const Bytes earlier, MapFile(path_));
  std::string_view whole = earlier.view();
  const size_t last_event = whole.rfind(",\n");
  if (last_event == std::string_view::npos) return absl::OkStatus();
  absl::ConsumeSuffix(&whole, "\n]\n");
  if (!nlohmann::json::accept(whole.substr(last_event + 2))) whole = whole.substr(0, last_event);
  bytes_ += std::ssize(whole);
  std::error_code error;
  std::filesystem::resize_file(path_, whole.size(), error);
  ASSIGN_OR_RETURN(file_, AppendFile::Open(path_));
  return absl::OkStatus();
}

absl::Status TraceWriter::Append(const std::string& events) {
  constexpr int64_t kLimitBytes = 200'000'000;
  if (has_failed_ || events.empty()) return absl::OkStatus();
  absl::Status status = [&]() -> absl::Status {
    if (!file_ && takeovers_ > 0 && Exists(path_)) RETURN_IF_ERROR(OpenEarlierFile());
    bytes_ += std::ssize(events);
    if (bytes_ > kLimitBytes)
      return Failure(path_, " has reached its limit of ", BytesText(kLimitBytes));
    if (file_) return file_->Append(events);
    RETURN_IF_ERROR(
        ReplaceFile(path_, {{"[", std::string_view(events).substr(1)}}, Durability::kCached));
    ASSIGN_OR_RETURN(file_, AppendFile::Open(path_));
    return absl::OkStatus();
  }();
  has_failed_ = !status.ok();
  return status;
}

}  // namespace lockstep
