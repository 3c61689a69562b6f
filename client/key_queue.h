#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "client/connections.h"
#include "protocol/piece_batch.h"

namespace lockstep {

// The requests of a program that are under way.
//
// Those for one piece go out one after the other. Otherwise higher priorities go first. A key has
// only a few large pieces in flight to a server, the lowest first on every worker, which bounds
// what the server holds without letting one key block another.
class KeyQueue {
 public:
  using Handle = int64_t;
  using Request = proto::KeyMessage::Piece;

  struct Part {
    int server = 0;
    Request request;
    Bytes payload;
    // Gets the answer and its values, and returns whether they fit. Without it nothing is read.
    std::function<bool(const Request& answer, const Bytes& values)> take;
    size_t value_bytes = 0;                             // Of an answer that lies in shared memory.
    std::shared_ptr<const proto::Optimizer> optimizer;  // Of a push, or null.
  };

  // `connections` must outlive it.
  explicit KeyQueue(Connections& connections)
      : connections_(connections),
        batches_(connections.num_servers()),
        received_(connections.num_servers()) {}

  // Add its parts next, and then call End. `what` is for messages: "the key 'w'".
  // A `list` is a call without parts or `what`, begun just before its members. It ends with them.
  Handle Begin(std::string what, int priority, Handle list = 0);
  void Add(Handle handle, Part&& part);
  void End(Handle handle);
  bool Knows(Handle handle) const { return handle > 0 && handle <= last_handle_; }
  bool IsDone(Handle handle) const { return !calls_.contains(handle); }

  // Takes in what has arrived, and sends what may go.
  absl::Status Pump();
  // Pumps only once the parts that were added since the last time are worth a message.
  absl::Status PumpIfDue();
  absl::Status Await(Handle handle);
  absl::Status AwaitAll();

  // Sends a message to every server, behind all requests if it is a barrier or a leave, and returns
  // the last answer.
  absl::StatusOr<proto::KeyMessage> AskAll(const proto::KeyMessage& question,
                                           const std::string& what);

 private:
  struct Call {
    std::string what;
    int priority = 0;
    int64_t open_parts = 0;
    Handle list = 0;
    bool reads = false;
  };
  using LaneId = std::pair<int, int>;  // Key and piece.
  struct Lane {
    std::list<std::pair<Handle, Part>> parts;
    bool is_in_flight = false;
    Bytes shared_values;  // Once known: where the server keeps the piece.
  };
  struct Batch {
    PieceBatch pieces;
    std::shared_ptr<const proto::Optimizer> optimizer;  // Of all its pushes.
  };

  absl::Status AwaitCondition(absl::FunctionRef<bool()> done,
                              absl::FunctionRef<std::string()> what);
  std::string WhatOf(Handle handle) const;
  void SendWhatMayGo();
  void Send(Part& part);
  void SendBatch(int server);
  absl::Status Finish(const LaneId& id, Lane& lane, const Request& answer, const Bytes& values);
  absl::Status Take(int server, const proto::KeyMessage& message, const Bytes& payload);
  absl::Status TakePiece(int server, const Request& answer, const Bytes& payload);

  Connections& connections_;
  Handle last_handle_ = 0;
  std::map<Handle, Call> calls_;
  absl::node_hash_map<LaneId, Lane> lanes_;
  std::set<std::tuple<int64_t, Handle, LaneId>> ready_;      // By falling priority.
  absl::flat_hash_map<std::pair<int, int>, int> in_flight_;  // By key and server.
  std::vector<Batch> batches_;  // By server. Empty outside SendWhatMayGo.
  size_t unpumped_bytes_ = 0;
  int64_t unsent_parts_ = 0;
  bool is_flushing_ = false;
  int answers_owed_ = 0;
  proto::KeyMessage last_answer_;
  std::vector<int64_t> received_;  // By server.
  int64_t events_ = 0;
  absl::Status status_;
};

}  // namespace lockstep
