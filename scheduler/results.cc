#include "scheduler/results.h"

#include <bit>

#include "absl/crc/crc32c.h"
#include "absl/time/clock.h"
#include "base/host.h"
#include "base/text.h"
#include "job/run_folder.h"

namespace lockstep {
namespace {

std::string WithChecksum(std::string_view bytes) {
  const uint32_t masked =
      std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + 0xa282ead8;
  return absl::StrCat(bytes, BytesOf(masked));
}

}  // namespace

absl::Status MetricsWriter::WriteEpoch(const Figures& figures) const {
  ASSIGN_OR_RETURN(const AppendFile file, AppendFile::Open(MetricsPath(folder_)));
  return file.Append(FiguresJson(figures) + "\n");
}

absl::Status MetricsWriter::WriteScalars(const SchedulerEffects::Scalars& scalars) {
  if (!events_) {
    ASSIGN_OR_RETURN(
        events_, AppendFile::Open(absl::StrCat(folder_, "/", kEventsFilePrefix,
                                               absl::ToUnixSeconds(absl::Now()), ".", HostName())));
    proto::Event first;
    first.set_file_version("brain.Event:2");
    RETURN_IF_ERROR(WriteEvent(first));
  }
  proto::Event event;
  event.set_step(scalars.step);
  for (const auto& [name, value] : scalars.figures) {
    proto::Event::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(name);
    scalar.set_value(static_cast<float>(value));
  }
  return WriteEvent(event);
}

absl::Status MetricsWriter::WriteEvent(proto::Event event) const {
  event.set_wall_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string payload = event.SerializeAsString();
  const uint64_t size = payload.size();
  return events_->Append(WithChecksum(BytesOf(size)) + WithChecksum(payload));
}

}  // namespace lockstep
