#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace lockstep {

// What goes before each message of a session.
struct Stamp {
  static constexpr uint64_t kReceipt = 0;
  static constexpr uint64_t kReconnected = UINT64_MAX;

  uint64_t number = kReceipt;  // Messages count from 1.
  uint64_t received = 0;       // The sender has all of the other end's messages up to this one.
};

// A message as sockets carry it.
struct Envelope {
  void Serialize(auto& snapshot) { snapshot(header, payload); }

  std::string header;
  Bytes payload;
};

struct Frame {
  void Serialize(auto& snapshot) { snapshot(peer, stamp.number, stamp.received, body); }

  std::string peer;  // On a listening socket: the connection.
  Stamp stamp;
  Envelope body;
};

// One end of a conversation that outlasts its connections. Each message arrives once and in order,
// whatever the wire has lost, repeated or reordered. It does no I/O and needs no timer: a wire
// loses messages only when it breaks, and the end that mends it calls Reconnected.
template <typename Body>
class Session {
 public:
  using Wire = std::function<void(Stamp, const Body&)>;

  // At most `limit` messages await a receipt, or an earlier message. Receipts mostly ride on the
  // answers, unless it `acknowledges_each`, so that the sender soon lets go of large messages.
  explicit Session(size_t limit, bool acknowledges_each = false)
      : limit_(limit), most_unreported_(acknowledges_each ? 0 : std::min<size_t>(64, limit / 4)) {}

  bool has_room() const { return kept_.size() < limit_; }

  // Returns false, and sends nothing, if there is no room.
  bool Send(Body body, const Wire& wire) {
    if (!has_room()) return false;
    kept_.push_back(std::move(body));
    Put(confirmed_ + kept_.size(), kept_.back(), wire);
    return true;
  }

  void Reconnected(const Wire& wire) {
    Put(Stamp::kReconnected, {}, wire);
    Repeat(wire);
  }

  // Returns the messages that are now due.
  std::vector<Body> Take(Stamp stamp, Body body, const Wire& wire) {
    for (; confirmed_ < stamp.received && !kept_.empty(); ++confirmed_) kept_.pop_front();
    std::vector<Body> due;
    if (stamp.number == Stamp::kReconnected) {
      Put(Stamp::kReceipt, {}, wire);
      Repeat(wire);
    } else if (stamp.number == received_ + 1) {
      due.push_back(std::move(body));
      while (auto next = early_.extract(++received_ + 1)) due.push_back(std::move(next.mapped()));
    } else if (stamp.number > received_ && stamp.number - received_ <= limit_) {
      early_.emplace(stamp.number, std::move(body));
    }
    if (received_ - reported_ > most_unreported_) Put(Stamp::kReceipt, {}, wire);
    return due;
  }

  void Serialize(auto& snapshot) {
    snapshot(limit_, most_unreported_, kept_, confirmed_, early_, received_, reported_);
  }

 private:
  void Put(uint64_t number, const Body& body, const Wire& wire) {
    reported_ = received_;
    wire({number, received_}, body);
  }

  void Repeat(const Wire& wire) {
    for (size_t i = 0; i < kept_.size(); ++i) Put(confirmed_ + i + 1, kept_[i], wire);
  }

  size_t limit_;
  size_t most_unreported_;
  std::deque<Body> kept_;  // From number confirmed_ + 1 on.
  uint64_t confirmed_ = 0;
  std::map<uint64_t, Body> early_;
  uint64_t received_ = 0;
  uint64_t reported_ = 0;
};

}  // namespace lockstep
