#include "base/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr size_t kQueueLimitBytes = 32 << 20;
constexpr auto kDrainTime = std::chrono::seconds(5);
constexpr std::string_view kClearLine = "\r\x1b[K";

size_t TerminalColumns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::Console()
    : is_terminal_(isatty(STDOUT_FILENO) != 0),
      queue_(std::make_shared<Queue>()),
      writer_([queue = queue_] { WriteQueued(*queue); }) {}

Console::~Console() {
  SetProgress("");
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_all();
  // A slow reader gets as long as it keeps reading.
  size_t before = 0;
  do {
    before = queue_->bytes;
    queue_->changed.wait_for(lock, kDrainTime,
                             [&] { return queue_->bytes < before || before == 0; });
  } while (queue_->bytes < before);
  const bool drained = queue_->bytes == 0;
  lock.unlock();
  if (drained) {
    writer_.join();
  } else {
    writer_.detach();
  }
}

void Console::Print(Stream stream, std::string line) {
  const std::scoped_lock lock(queue_->mutex);
  if (queue_->bytes > kQueueLimitBytes) {
    ++dropped_lines_;
    return;
  }
  if (!progress_.empty()) Enqueue(Stream::kOut, std::string(kClearLine));
  if (dropped_lines_ > 0) {
    Enqueue(Stream::kError, absl::StrCat("(", Count(std::exchange(dropped_lines_, 0), "line"),
                                         " not shown here; the run's logs folder has them)\n"));
  }
  Enqueue(stream, std::move(line) + '\n');
  if (!progress_.empty()) Enqueue(Stream::kOut, progress_);
}

bool Console::is_idle() const {
  const std::scoped_lock lock(queue_->mutex);
  return queue_->bytes == 0;
}

void Console::SetProgress(std::string line) {
  if (!is_terminal_) return;
  // A wrapped line cannot be cleared. In UTF-8, bytes of the form 10xxxxxx take no column.
  line.erase(
      std::ranges::find_if(line, [room = TerminalColumns()](
                                     char c) mutable { return (c & 0xC0) != 0x80 && --room == 0; }),
      line.end());
  const std::scoped_lock lock(queue_->mutex);
  if (line == progress_ || queue_->bytes > kQueueLimitBytes) return;
  progress_ = std::move(line);
  Enqueue(Stream::kOut, absl::StrCat(kClearLine, progress_));
}

void Console::Enqueue(Stream stream, std::string text) {
  queue_->bytes += text.size();
  queue_->texts.emplace_back(stream, std::move(text));
  queue_->changed.notify_all();
}

void Console::WriteQueued(Queue& queue) {
  std::unique_lock lock(queue.mutex);
  while (true) {
    queue.changed.wait(lock, [&] { return queue.closed || !queue.texts.empty(); });
    if (queue.texts.empty()) return;
    const auto [stream, text] = std::move(queue.texts.front());
    queue.texts.pop_front();
    lock.unlock();
    // A reader that has gone, as `head` does, is no reason to stop the job.
    WriteAll(static_cast<int>(stream), text, "the terminal").IgnoreError();
    lock.lock();
    queue.bytes -= text.size();
    queue.changed.notify_all();
  }
}

}  // namespace lockstep
