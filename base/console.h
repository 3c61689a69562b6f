#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace lockstep {

// Writes lines to standard output and error, and keeps a progress line below them on a terminal.
//
// A paused terminal or a full pipe must not stall a job, so a thread does the writing. Past a bound
// it drops lines and says how many; the log files keep all of them. Thread-safe.
class Console {
 public:
  enum class Stream : uint8_t { kOut = 1, kError = 2 };

  Console();
  ~Console();  // Waits a few seconds at most for the reader to take what is queued.

  void Print(Stream stream, std::string line);
  bool is_idle() const;  // It has written all that it was given.

  // Shown on a terminal only. An empty line removes it.
  void SetProgress(std::string line);
  bool shows_progress() const { return is_terminal_; }

 private:
  struct Queue {
    std::mutex mutex;  // Guards all the rest.
    std::condition_variable changed;
    std::deque<std::pair<Stream, std::string>> texts;
    size_t bytes = 0;
    bool closed = false;
  };

  static void WriteQueued(Queue& queue);
  void Enqueue(Stream stream, std::string text);  // Needs the queue's mutex.

  const bool is_terminal_;
  const std::shared_ptr<Queue> queue_;  // Shared, since a blocked writer outlives the console.
  std::string progress_;                // Guarded by the queue's mutex.
  int64_t dropped_lines_ = 0;           // Likewise.
  std::thread writer_;
};

}  // namespace lockstep
