#include "scheduler/snapshot.h"

#include <cstring>

#include "scheduler/roster.h"

namespace lockstep {

std::vector<std::string_view> Snapshot::parts() const {
  std::vector<std::string_view> parts;
  for (const auto& [own, borrowed] : parts_) {
    parts.push_back(own);
    if (!borrowed.empty()) parts.push_back(borrowed);
  }
  return parts;
}

void Snapshot::TakeRaw(void* field, size_t size) {
  if (!is_reading()) {
    parts_.back().first.append(static_cast<const char*>(field), size);
  } else if (unread_->size() < size) {
    has_failed_ = true;
  } else {
    std::memcpy(field, unread_->data(), size);
    unread_->remove_prefix(size);
  }
}

size_t Snapshot::TakeCount(size_t count) {
  Take(count);
  has_failed_ |= is_reading() && count > unread_->size();
  return has_failed_ ? 0 : count;
}

std::string_view Snapshot::TakeView(std::string_view bytes) {
  constexpr size_t kLongestCopy = 1 << 16;
  const size_t size = TakeCount(bytes.size());
  if (is_reading()) {
    bytes = unread_->substr(0, size);
    unread_->remove_prefix(size);
  } else if (size <= kLongestCopy) {
    parts_.back().first += bytes;
  } else {
    parts_.back().second = bytes;
    parts_.emplace_back();
  }
  return bytes;
}

void Snapshot::Take(std::string& text) {
  if (const std::string_view taken = TakeView(text); is_reading()) text = taken;
}

void Snapshot::Take(Bytes& bytes) {
  if (const std::string_view taken = TakeView(bytes.view()); is_reading())
    bytes = Bytes::Own(std::vector<char>(taken.begin(), taken.end()));
}

void Snapshot::SizeOnly(Bytes& bytes) {
  constexpr size_t kMostBytes = 64 << 20;
  size_t size = bytes.size();
  Take(size);
  if (!is_reading()) return;
  static const Bytes kBlank = Bytes(std::calloc(kMostBytes, 1), kMostBytes, nullptr);
  bytes = kBlank.Part(0, size);
}

void Snapshot::TakeMessage(google::protobuf::MessageLite& message) {
  if (is_reading()) {
    has_failed_ |= !message.ParseFromString(TakeView(""));
  } else {
    TakeCount(message.ByteSizeLong());
    message.AppendToString(&parts_.back().first);
  }
}

void Snapshot::Take(absl::Status& status) {
  absl::StatusCode code = status.code();
  Take(code);
  if (const std::string_view message = TakeView(status.message()); is_reading())
    status = absl::Status(code, message);
}

void Snapshot::Take(const Member*& member) {
  const bool is_known = !is_reading() && member != nullptr;
  proto::Role role = is_known ? member->role : proto::WORKER;
  int rank = is_known ? member->rank : -1;
  (*this)(role, rank);
  member = roster_->Find(role, rank);
}

void Snapshot::Take(Layout& layout) {
  proto::Setup holder;
  *holder.mutable_tensors() = layout.tensors();
  int slices = layout.slices();
  (*this)(holder, slices);
  if (is_reading()) layout = Layout::Make(holder.tensors(), slices).value_or(Layout());
}

void Snapshot::Take(StoredTensor& tensor) {
  (*this)(tensor.shape, tensor.type.kind, tensor.type.bytes, tensor.type.big_endian,
          tensor.is_boolean, tensor.is_finite);
}

void Snapshot::Take(Checkpoint& checkpoint) {
  (*this)(checkpoint.manifest, checkpoint.tensors, checkpoint.init_from_written_at);
  for (auto& [name, tensor] : checkpoint.tensors) {
    // No file has what is added to a script's checkpoint of format 1.
    if (!checkpoint.manifest.has_script_state() && name.starts_with("lockstep:"))
      Take(tensor.bytes);
  }
}

void Snapshot::Take(std::shared_ptr<const Checkpoint>& checkpoint) {
  // The disk's thread may be reading the original.
  std::optional<Checkpoint>& copy = copies_.emplace_back();
  if (checkpoint) copy = *checkpoint;
  Take(copy);
  if (is_reading()) checkpoint = copy ? std::make_shared<const Checkpoint>(*copy) : nullptr;
}

void Snapshot::Take(FoundCheckpoint& found) {
  bool is_ok = found.checkpoint.ok();
  (*this)(is_ok, found.warnings);
  if (is_ok) {
    if (is_reading()) found.checkpoint = Checkpoint();
    Take(*found.checkpoint);
  } else {
    absl::Status status = found.checkpoint.status();
    Take(status);
    if (is_reading()) found.checkpoint = status;
  }
}

}  // namespace lockstep
