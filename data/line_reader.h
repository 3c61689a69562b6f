#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

namespace lockstep {

// Reads a text file of any size line by line, in bounded memory, as NormalizeText would give it.
class LineReader {
 public:
  static constexpr int64_t kMaxLineBytes = 64 << 20;

  static absl::StatusOr<LineReader> Open(const std::string& path);

  // False at the end, or after an error, which `status` then holds. `line` lasts until the next
  // call.
  bool Next(std::string_view& line);
  const absl::Status& status() const { return status_; }

  int64_t line_number() const { return line_number_; }
  std::string Where() const { return absl::StrCat(file_.path(), " line ", line_number_); }

 private:
  absl::Status Refill();

  RandomAccessFile file_;
  std::string mark_;  // The byte order mark of a UTF-16 file.
  int64_t offset_ = 0;
  std::string text_;  // Whole lines.
  size_t position_ = 0;
  int64_t line_number_ = 0;
  absl::Status status_;
};

}  // namespace lockstep
