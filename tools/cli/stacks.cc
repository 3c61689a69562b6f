#include "tools/cli/stacks.h"

#include <map>

#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/text.h"
#include "net/uplink.h"
#include "tools/launcher/invitation.h"

namespace lockstep {

absl::StatusOr<std::string> StacksOfWorkers(const std::string& folder,
                                            const proto::JobStatus& status) {
  constexpr absl::Duration kPatience = absl::Seconds(4);
  ASSIGN_OR_RETURN(const proto::Invitation invitation, ReadInvitation(folder));
  if (!status.has_port()) return Failure("the job in ", folder, " has not started its workers yet");
  Network network(invitation.secret());
  ASSIGN_OR_RETURN(Uplink link, Uplink::Connect(network, Uplink::Head::kScheduler,
                                                invitation.scheduler_address(), status.port(),
                                                kPatience, kPatience));
  proto::Control message;
  message.set_ask_stacks(true);
  link.Send(message);

  std::vector<const proto::JobStatus::Node*> workers;
  for (const proto::JobStatus::Node& node : status.nodes()) {
    if (node.name().starts_with("worker")) workers.push_back(&node);
  }
  std::map<int, std::string> answers;
  for (const absl::Time deadline = MonotonicNow() + kPatience;
       answers.size() < workers.size() && MonotonicNow() < deadline;) {
    Socket::Wait({{&link.socket()}}, {}, deadline - MonotonicNow());
    while (link.Receive(message)) {
      if (message.has_stacks()) answers[message.stacks().worker()] = message.stacks().text();
    }
  }

  std::string text;
  for (int worker = 0; worker < std::ssize(workers); ++worker) {
    const proto::JobStatus::Node& node = *workers[worker];
    absl::StrAppend(&text, "\n", node.name(), " on ", Printable(node.host()),
                    node.has_torch_rank() ? absl::StrCat(", rank ", node.torch_rank()) : "", ":\n");
    const std::string stacks = !answers.contains(worker) ? "It has ended, or its host is silent"
                               : answers[worker].empty() ? "No Python process of it has called in"
                                                         : answers[worker];
    for (const std::string_view line : absl::StrSplit(stacks, '\n', absl::SkipEmpty()))
      absl::StrAppend(&text, "  ", Printable(line), "\n");
  }
  return text;
}

}  // namespace lockstep
