#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "base/host.h"
#include "net/socket.h"
#include "scheduler/effects.h"

namespace lockstep {

// Moves cargo to and from the nodes, at a port and on threads of its own; see protocol/cargo.h. The
// caller only passes references to the bytes, and no call waits for the network. The core has only
// a few blocks under way at a time, which bounds what is sent.
class Carrier {
 public:
  // A node must call by CargoName, with `takeovers`. An empty `address` means every interface, and
  // `port` 0 any that is free.
  static absl::StatusOr<std::unique_ptr<Carrier>> Listen(std::string_view secret,
                                                         const std::string& address, int port,
                                                         int takeovers);
  ~Carrier();

  int port() const { return port_; }
  // It waits here until the peer has connected.
  void Send(SchedulerEffects::Message cargo);
  void Forget(const std::string& peer);

  int fd() const { return has_arrivals_.fd(); }  // Readable when there are arrivals.
  std::vector<SchedulerEffects::Message> TakeArrivals();

 private:
  Carrier(std::string_view secret, int takeovers)
      : network_(secret), prefix_(CargoName(takeovers, "")) {}

  void Run();
  void SendWaiting();
  bool Receive();  // Returns whether there is room for more.

  Network network_;
  const std::string prefix_;
  int port_ = 0;
  Wakeup has_orders_;
  Wakeup has_arrivals_;
  // Only the thread uses these two.
  std::optional<Socket> socket_;
  std::map<std::string, std::deque<SchedulerEffects::Message>> waiting_;

  std::mutex mutex_;
  std::vector<SchedulerEffects::Message> to_send_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> to_forget_ ABSL_GUARDED_BY(mutex_);
  std::vector<SchedulerEffects::Message> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lockstep
