#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "kvstore/key_layout.h"
#include "server/row_table.h"
#include "server/service.h"

namespace lockstep {

// Serves a job whose programs push and pull keys as they like; see proto/keys.proto.
//
// A piece is updated in place. That is safe because its round needs a push from every worker that
// could be reading it, and a worker pushes only when it has read.
class KeyStore : public Service {
 public:
  // `arena` is the writable view of `memory`, and zeroed.
  KeyStore(const proto::Setup& setup, std::span<float> arena, Bytes memory);

  void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now,
                 ServerEffects& effects) override;
  void OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                  absl::Time now, ServerEffects& effects) override;
  proto::Heartbeat Progress(ServerEffects& effects) override;

 private:
  using Request = proto::KeyMessage::Piece;

  struct Push {
    Request request;
    Bytes values;
    std::vector<RowGradients> rows;
  };
  struct Piece {
    std::span<float> values;
    std::array<std::vector<float>, 2> moments;
    int num_moments = 0;
    int64_t updates = 0;
    bool is_set = false;
    std::map<int, Request> awaiting_set;  // These three are by worker.
    std::map<int, Push> pushes;           // That have no answer yet.
    std::map<int, int64_t> counts;        // dist_async: pushes since the barrier.
  };
  struct Key {
    KeyLayout layout;
    uint64_t seed = 0;
    int declared_by = 0;
    std::map<int, Piece> pieces;
    std::optional<RowTable> table;
  };
  struct Worker {
    bool takes_part() const { return !has_left && !is_at_barrier; }

    std::vector<Key*> keys;                                   // By its own numbers.
    std::map<int, std::vector<RowGradients>> unclaimed_rows;  // By key.
    bool has_left = false;
    bool is_at_barrier = false;
    int64_t sent = 0;
    std::optional<proto::KeyMessage::Blocked> blocked;
  };

  absl::Status Declare(int worker, const proto::KeyMessage::Declare& declaration,
                       ServerEffects& effects);
  bool OnPiece(const Sender& from, const Request& request, const Bytes& payload,
               ServerEffects& effects);
  bool Set(Key& key, Piece& piece, const Request& request, const Bytes& values);
  // Finishes the piece's round if it is complete.
  void Settle(Key& key, Piece& piece, ServerEffects& effects);
  void Update(Key& key, Piece& piece, const std::map<int, Push>& pushes, ServerEffects& effects);
  void Answer(int worker, Key& key, Piece& piece, const Request& request, ServerEffects& effects,
              int staleness = 0);
  // After a worker has stopped taking part.
  void Reconsider(ServerEffects& effects);
  void ReportAnyStall(ServerEffects& effects) const;
  proto::KeyMessage& Send(int worker, ServerEffects& effects, Bytes payload = {});
  void Fail(const absl::Status& status, ServerEffects& effects);

  const int place_;
  const int num_servers_;
  const bool is_asynchronous_;
  const int staleness_;
  std::span<float> free_arena_;
  const Bytes memory_;
  std::map<std::string, Key> keys_;
  std::vector<Worker> workers_;
  bool failed_ = false;
  int most_staleness_ = 0;
  int64_t dropped_messages_ = 0;
};

}  // namespace lockstep
