#include "data/line_reader.h"

#include "absl/strings/match.h"
#include "base/text.h"

namespace lockstep {

absl::StatusOr<LineReader> LineReader::Open(const std::string& path) {
  LineReader reader;
  ASSIGN_OR_RETURN(reader.file_, RandomAccessFile::Open(path));
  ASSIGN_OR_RETURN(const std::string start, reader.file_.Read(0, 2));
  if (start == "\xFF\xFE" || start == "\xFE\xFF") reader.mark_ = start;
  return reader;
}

absl::Status LineReader::Refill() {
  const size_t unit = mark_.empty() ? 1 : 2;
  const auto encoded = [&](char c) {
    return mark_.empty()        ? std::string{c}
           : mark_[0] == '\xFF' ? std::string{c, 0}
                                : std::string{0, c};
  };
  const std::string line_feed = encoded('\n');
  const std::string carriage_return = encoded('\r');
  for (int64_t wanted = 1 << 18; wanted <= kMaxLineBytes; wanted *= 2) {
    ASSIGN_OR_RETURN(std::string block, file_.Read(offset_, wanted));
    size_t end = block.size();
    if (offset_ + std::ssize(block) < file_.size()) {
      // Stop after the last line end. A CR at the very end may yet be half of a CRLF.
      const auto ends_line = [&] {
        const std::string_view last = std::string_view(block).substr(end - unit, unit);
        return last == line_feed || (last == carriage_return && end < block.size());
      };
      // A very long line is refused without a walk through all of it.
      if (!absl::StrContains(block, '\n') && !absl::StrContains(block, '\r')) continue;
      while (end > 0 && !ends_line()) end -= unit;
      if (end == 0) continue;
    }
    block.resize(end);
    offset_ += static_cast<int64_t>(end);
    text_ = NormalizeText(mark_.empty() ? block : mark_ + block);
    position_ = 0;
    return absl::OkStatus();
  }
  return BadInput(file_.path(), " line ", line_number_ + 1, " is longer than the limit of ",
                  BytesText(kMaxLineBytes));
}

bool LineReader::Next(std::string_view& line) {
  while (position_ >= text_.size()) {
    if (offset_ == file_.size()) return false;
    status_ = Refill();
    if (!status_.ok()) return false;
  }
  line = std::string_view(text_).substr(position_, text_.find('\n', position_) - position_);
  position_ += line.size() + 1;
  ++line_number_;
  return true;
}

}  // namespace lockstep
