#include "data/recordio.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/text.h"
#include "data/class_list.h"
#include "data/line_reader.h"

namespace lockstep {
namespace {

enum Flag : uint8_t { kWhole, kFirst, kMiddle, kLast };

constexpr int kLengthBits = 29;
constexpr int64_t kFrameHeaderBytes = 8;
constexpr uint32_t kMaxLabels = 1 << 20;

struct ImageHeader {
  uint32_t more_labels;  // If not 0, this many labels follow and replace `label`.
  float label;
  uint64_t id;
  uint64_t second_id;
};

struct Record {
  std::string payload;  // Or its start.
  int64_t end = 0;
};

// Joins the frames of the record at `offset`, and keeps up to `limit` bytes of it.
absl::StatusOr<Record> ReadRecord(const RandomAccessFile& file, int64_t offset, int64_t limit) {
  Record record = {.end = offset};
  for (bool first = true;; first = false) {
    ASSIGN_OR_RETURN(const std::string header, file.Read(record.end, kFrameHeaderBytes));
    if (header.size() < kFrameHeaderBytes)
      return BadInput("the file is truncated: it ends within a frame's header");
    if (!header.starts_with(BytesOf(kRecordMagic)))
      return BadInput("expected a frame's magic number at offset ", record.end,
                      ", found other bytes");
    const uint32_t flag = LoadUnaligned<uint32_t>(&header[4]) >> kLengthBits;
    const int64_t length = LoadUnaligned<uint32_t>(&header[4]) & ((1U << kLengthBits) - 1);
    if (flag > kLast || first != (flag <= kFirst))
      return BadInput("the frame at offset ", record.end, " is out of order");
    const int64_t start = record.end + kFrameHeaderBytes;
    record.end = start + RoundUp(length, 4);
    if (record.end > file.size()) {
      return BadInput("the file is truncated, or a length is wrong: expected ", length,
                      " bytes, found ", file.size() - start);
    }
    if (!first && std::ssize(record.payload) < limit)
      record.payload += BytesOf(kRecordMagic);  // The writer cut it out.
    ASSIGN_OR_RETURN(
        const std::string bytes,
        file.Read(start, std::clamp<int64_t>(limit - std::ssize(record.payload), 0, length)));
    record.payload += bytes;
    if (flag == kWhole || flag == kLast) return record;
  }
}

// The first offset from `from` on at which a record seems to start, or the file's size.
absl::StatusOr<int64_t> NextRecordStart(const RandomAccessFile& file, int64_t from) {
  constexpr int64_t kBlockBytes = 4096;
  for (; from < file.size(); from += kBlockBytes) {
    ASSIGN_OR_RETURN(const std::string block, file.Read(from, kBlockBytes + 4));
    for (int64_t at = 0; at + kFrameHeaderBytes <= std::ssize(block); at += 4) {
      if (LoadUnaligned<uint32_t>(&block[at]) == kRecordMagic &&
          LoadUnaligned<uint32_t>(&block[at + 4]) >> kLengthBits <= kFirst)
        return from + at;
    }
  }
  return file.size();
}

class RecordSource : public ImageSource {
 public:
  explicit RecordSource(RandomAccessFile file) : file_(std::move(file)) {}

  int64_t size() const override { return std::ssize(offsets_); }
  std::string Locate(int64_t image) const override { return Place(image, offsets_[image]); }

  absl::StatusOr<std::string> ReadEncoded(int64_t image) const override {
    ASSIGN_OR_RETURN(Record record,
                     InContext(Locate(image), ReadRecord(file_, offsets_[image], INT32_MAX)));
    ASSIGN_OR_RETURN(const size_t start, InContext(Locate(image), ImageStart(record.payload)));
    return std::move(record.payload.erase(0, start));
  }

  absl::Status Scan(DamageLog& damage) {
    for (int64_t offset = 0; offset < file_.size();) {
      const absl::StatusOr<int64_t> end = Add(offset, damage);
      if (end.ok()) {
        offset = *end;
        continue;
      }
      RETURN_IF_ERROR(damage.Report(InContext(Place(size(), offset), end.status())));
      damaged_offsets_.push_back(offset);
      ASSIGN_OR_RETURN(offset, NextRecordStart(file_, offset + 4));
    }
    return absl::OkStatus();
  }

  // Takes the records that the index lists, in its order.
  absl::Status Follow(const std::string& index_path, bool must_list_all) {
    ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(index_path));
    std::vector<int64_t> offsets;
    std::vector<float> listed_labels;
    for (std::string_view line; lines.Next(line);) {
      const std::vector<std::string_view> words =
          absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
      int64_t offset = 0;
      if (words.empty()) continue;
      if (words.size() != 2 || !absl::SimpleAtoi(words[1], &offset))
        return BadInput(lines.Where(), ": expected a key and an offset, found ", Quoted(line));
      if (std::ranges::binary_search(damaged_offsets_, offset)) continue;
      const auto record = std::ranges::lower_bound(offsets_, offset);
      if (record == offsets_.end() || *record != offset) {
        return BadInput(lines.Where(), ": no record of ", file_.path(), " starts at offset ",
                        offset, ", so the index is stale");
      }
      offsets.push_back(offset);
      const auto label = labels.begin() + (record - offsets_.begin()) * label_width;
      listed_labels.insert(listed_labels.end(), label, label + label_width);
    }
    RETURN_IF_ERROR(lines.status());
    if (must_list_all && !std::ranges::equal(Sorted(offsets), offsets_)) {
      return BadInput(index_path, " lists ", Count(std::ssize(offsets), "record"),
                      ", which are not the ", size(), " of ", file_.path(),
                      ", so the index is stale");
    }
    offsets_ = std::move(offsets);
    labels = std::move(listed_labels);
    return absl::OkStatus();
  }

 private:
  static std::vector<int64_t> Sorted(std::vector<int64_t> offsets) {
    std::ranges::sort(offsets);
    return offsets;
  }

  static absl::StatusOr<size_t> ImageStart(std::string_view payload) {
    const uint32_t more = payload.size() < sizeof(ImageHeader)
                              ? 0
                              : LoadUnaligned<ImageHeader>(payload.data()).more_labels;
    const size_t start = sizeof(ImageHeader) + more * sizeof(float);
    if (more > kMaxLabels || start > payload.size())
      return BadInput("it is too short for its labels; is this a file of images?");
    return start;
  }

  std::string Place(int64_t record, int64_t offset) const {
    return absl::StrCat(file_.path(), ": record ", record, " at offset ", offset);
  }

  // Returns where the record ends.
  absl::StatusOr<int64_t> Add(int64_t offset, const DamageLog& damage) {
    // Enough for the labels and the image's signature, once the number of labels is known.
    const bool reads_all = damage.skips() || offsets_.empty();
    ASSIGN_OR_RETURN(const Record record,
                     ReadRecord(file_, offset, reads_all ? INT32_MAX : 4 * label_width + 1024));
    // A length that is too large swallows the frames after it. No whole payload holds the magic.
    if (damage.skips()) {
      ASSIGN_OR_RETURN(const int64_t next, NextRecordStart(file_, offset + 4));
      if (next < record.end)
        return BadInput("its length is wrong: another record starts at offset ", next);
    }
    ASSIGN_OR_RETURN(const size_t start, ImageStart(record.payload));
    RETURN_IF_ERROR(damage.CheckImage(std::string_view(record.payload).substr(start)));
    const auto header = LoadUnaligned<ImageHeader>(record.payload.data());
    const int64_t width = std::max(1U, header.more_labels);
    if (!offsets_.empty() && width != label_width)
      return BadInput("it has ", Count(width, "label"), ", but the first record has ", label_width);
    label_width = width;
    if (header.more_labels == 0) labels.push_back(header.label);
    for (size_t at = sizeof header; at < start; at += sizeof(float))
      labels.push_back(LoadUnaligned<float>(&record.payload[at]));
    offsets_.push_back(offset);
    return record.end;
  }

  const RandomAccessFile file_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> damaged_offsets_;
};

void AppendFrame(Flag flag, std::string_view payload, std::string& bytes) {
  const uint32_t word = uint32_t{flag} << kLengthBits | payload.size();
  absl::StrAppend(&bytes, BytesOf(kRecordMagic), BytesOf(word), payload);
  bytes.resize(RoundUp(std::ssize(bytes), 4));
}

// Files that were packed one by one number their classes differently if one lacks a class.
absl::Status NameClasses(const DataRequest& request, int64_t record_bytes, ImageSource& source) {
  const std::string path = ClassListPathOf(request.path);
  if (!request.Wants(kLabelField) || source.label_width != 1) return absl::OkStatus();
  if (!IsClassList(path)) {
    if (!request.classes.empty())
      source.notes.push_back(absl::StrCat("warning: ", request.path,
                                          " has no list of classes from `lockstep pack` beside it, "
                                          "so its labels are taken to be the training data's"));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> own, ReadClassList(path, record_bytes));
  const ClassNumbers numbers(request, own, source.notes);
  source.classes = numbers.classes();
  for (float& label : source.labels) {
    if (!(label >= 0 && label < static_cast<float>(own.size())))
      return BadInput(path, " has no name for the label ", NumberText(label));
    ASSIGN_OR_RETURN(const int number, numbers.Of(own[static_cast<size_t>(label)]));
    label = static_cast<float>(number);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ImageSource>> OpenRecordIo(const DataRequest& request) {
  ASSIGN_OR_RETURN(RandomAccessFile file, RandomAccessFile::Open(request.path));
  const int64_t bytes = file.size();
  auto source = std::make_unique<RecordSource>(std::move(file));
  DamageLog damage(request);
  RETURN_IF_ERROR(source->Scan(damage));
  damage.AddNote(source->notes);
  if (!request.index_path.empty()) {
    RETURN_IF_ERROR(source->Follow(request.index_path, /*must_list_all=*/false));
  } else if (const std::string beside = IndexPathOf(request.path); Exists(beside)) {
    const absl::Status status = source->Follow(beside, /*must_list_all=*/true);
    if (!status.ok() && !damage.skips())
      return BadInput(status.message(), "; delete it, as it is not needed");
    if (!status.ok())
      source->notes.push_back(absl::StrCat("Ignored the index: ", status.message()));
  }
  RETURN_IF_ERROR(NameClasses(request, bytes, *source));
  return source;
}

absl::StatusOr<std::string> ImageRecord(uint64_t id, std::span<const float> labels,
                                        std::string_view image) {
  const bool is_single = labels.size() == 1;
  const ImageHeader header = {is_single ? 0 : static_cast<uint32_t>(labels.size()),
                              is_single ? labels[0] : 0, id, 0};
  std::string payload(BytesOf(header));
  for (size_t i = 0; i < header.more_labels; ++i) payload += BytesOf(labels[i]);
  payload += image;
  if (labels.size() > kMaxLabels || payload.size() >> kLengthBits != 0)
    return BadInput("it is too large for a record");
  // A reader finds records by the magic, so where the payload has one, it is cut there.
  std::string bytes;
  size_t begin = 0;
  for (size_t at = 0; at + 4 <= payload.size(); at += 4) {
    if (LoadUnaligned<uint32_t>(&payload[at]) != kRecordMagic) continue;
    AppendFrame(bytes.empty() ? kFirst : kMiddle,
                std::string_view(payload).substr(begin, at - begin), bytes);
    begin = at + 4;
  }
  AppendFrame(bytes.empty() ? kWhole : kLast, std::string_view(payload).substr(begin), bytes);
  return bytes;
}

std::string IndexPathOf(const std::string& path) {
  return std::filesystem::path(path).replace_extension(".idx");
}

}  // namespace lockstep
