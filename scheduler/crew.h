#pragma once

#include <optional>
#include <vector>

#include "scheduler/incidents.h"

namespace lockstep {

// The workers of a job of scripts: which of them are members, and so hold the job's state; where
// each one stands; and who leads. It halts them, and lets them go on as a team.
class Crew {
 public:
  using Workers = std::vector<const Member*>;

  // `context` must outlive it.
  explicit Crew(Context& context) : context_(context) {}

  const Workers& members() const { return members_; }
  // The leader, or until there is one again the first member.
  const Member& leader() const { return leader_ != nullptr ? *leader_ : *members_[0]; }
  // The call that a member waits in until it is told otherwise. Null while it runs.
  const proto::Stand* StandOf(const Member& member) const;
  bool all_stand() const;
  // These two need all members to stand. Laggards lack the result of the furthest one's last round.
  const Member& Furthest() const;
  Workers Laggards() const;
  // The workers that are not members, and ask for this.
  Workers Wanting(proto::Stand::Kind kind) const;
  bool HasReplayed(const Member& worker) const { return scripts_[worker].has_journal; }
  // Of the members' rounds, one that needs the stream of a worker that is no member. Else null.
  const Member* MissingStream() const;
  // Fails, naming both, if two members' scripts do different things.
  absl::Status CheckAgreement() const;
  // The members whose checksums differ from the leader's, and the first tensor that does.
  std::pair<Workers, std::string> Drifters() const;

  // False if the worker is in no position to say so.
  bool OnStand(const Member& worker, const proto::Stand& stand);
  void OnSample(const Member& worker, const proto::Sample& sample);
  // `worker` has been sent all of a parcel, and runs its script again unless it is at a meeting.
  void OnParcelSent(const Member& worker, proto::Parcel::Purpose purpose);
  bool OnGone(const Member& worker);  // Returns whether it was a member.

  bool is_halted() const { return is_halted_; }
  void Halt();
  // Ends a halt. All members stand at one call. The leader's work begins no sooner than
  // `from_step`.
  const proto::Team& FormTeam(bool must_meet, int64_t from_step);
  const proto::Team& team() const { return team_; }
  void Proceed(const proto::Proceed& proceed);

  void Serialize(Snapshot& snapshot) { snapshot(scripts_, members_, leader_, team_, is_halted_); }

 private:
  struct Script {
    void Serialize(Snapshot& snapshot) {
      snapshot(is_member, has_journal, is_unchecked, stand, sample);
    }

    bool is_member = false;
    bool has_journal = false;
    bool is_unchecked = false;  // No witness has computed its first slice yet.
    std::optional<proto::Stand> stand;
    std::optional<proto::Sample> sample;  // The first of the two for its first slice.
  };

  absl::Status PartedWays(const Member& one, const Member& other) const;

  Context& context_;
  PerProcess<Script> scripts_;
  Workers members_;  // By rank.
  const Member* leader_ = nullptr;
  proto::Team team_;
  bool is_halted_ = true;
};

}  // namespace lockstep
