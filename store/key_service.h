#pragma once

#include <map>
#include <optional>
#include <vector>

#include "protocol/key_layout.h"
#include "protocol/piece_batch.h"
#include "store/service.h"

namespace lockstep {

// Serves a job whose programs push and pull keys as they like; see proto/keys.proto. The leaves of
// a round are the workers' ranks, and it sums unless a push brings an optimizer.
//
// A piece is updated in place. That is safe because its round needs a push from every worker that
// could be reading it, and a worker pushes only when it has read.
class KeyService : public Service {
 public:
  KeyService(const proto::Setup& setup, Segment memory);
  static absl::StatusOr<std::unique_ptr<Service>> Make(const proto::Setup& setup);

  void OnControl(const proto::Control& message, const Bytes& payload, absl::Time now) override;
  void OnExchange(const Sender& from, const proto::Exchange& message, const Bytes& payload,
                  absl::Time now) override;
  proto::Heartbeat Progress() override;

 private:
  using Request = proto::KeyMessage::Piece;

  struct OpenPush {
    Request request;
    std::shared_ptr<const proto::Optimizer> optimizer;  // Or null.
  };
  struct Piece {
    Entry* entry = nullptr;
    Round round;
    bool is_set = false;
    std::map<int, Request> awaiting_set;  // These three are by worker.
    std::map<int, OpenPush> pushes;       // That have no answer yet.
    std::map<int, int64_t> counts;        // dist_async: pushes since the barrier.
  };
  struct Key {
    KeyLayout layout;
    uint64_t seed = 0;
    int declared_by = 0;
    std::map<int, Piece> pieces;  // Those on this server.
  };
  struct Worker {
    bool takes_part() const { return !has_left && !is_at_barrier; }

    std::vector<Key*> keys;  // By its own numbers.
    std::map<int, std::vector<Round::Rows>>
        unclaimed_rows;                                 // By key: rows whose push has more to come.
    std::shared_ptr<const proto::Optimizer> optimizer;  // Of the message in hand, or null.
    bool has_left = false;
    bool is_at_barrier = false;
    PieceBatch answers;  // They leave when the event in hand has been dealt with.
    int64_t sent = 0;
    std::optional<proto::KeyMessage::Blocked> blocked;
  };

  absl::Status Declare(int worker, const proto::KeyMessage::Declare& declaration);
  bool OnPiece(const Sender& from, const Request& request, const Bytes& payload);
  bool Set(int worker, Piece& piece, const Request& request, const Bytes& values);
  bool Push(int worker, Key& key, const Request& request, const Bytes& values);
  // Finishes the piece's round if it is complete, and answers the pushes that need wait no longer.
  void Advance(const Key& key, Piece& piece);
  void Update(const Key& key, Piece& piece);
  void Answer(int worker, Piece& piece, const Request& request);
  // After a worker has left or has reached the barrier.
  void Reconsider();
  void RenewQuorum();
  void ReportAnyStall();
  proto::KeyMessage& Send(int worker, Bytes payload = {});  // Behind its batch.
  void SendBatch(int worker);
  void SendBatches();

  const int max_staleness_;
  std::map<std::string, Key> keys_;
  std::vector<Worker> workers_;
  std::vector<int> with_answers_;
  std::shared_ptr<const Quorum> quorum_;
  int64_t most_staleness_ = 0;
};

}  // namespace lockstep
