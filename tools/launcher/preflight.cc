#include "tools/launcher/preflight.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/text.h"
#include "job/job.h"

namespace lockstep {
namespace {

using proto::AgentMessage;

class Preflight {
 public:
  using Poll = std::function<absl::StatusOr<std::vector<Fleet::Event>>()>;

  Preflight(const LaunchPlan& plan, Fleet& fleet, const Poll& poll)
      : plan_(plan), fleet_(fleet), poll_(poll) {}

  absl::Status Run(JobOutput& output) {
    const auto is_due = [](const Fleet::SiteState& site) {
      return site.peer.empty() && site.lost.ok();
    };
    while (std::ranges::any_of(fleet_.sites(), is_due)) RETURN_IF_ERROR(poll_().status());
    if (plan_.kind != LauncherKind::kLocal) {
      for (int site = 1; site < std::ssize(plan_.sites); ++site) Ask(site, CheckFor(plan_, site));
      RETURN_IF_ERROR(AwaitAnswers());
      const AgentMessage probe = probe_;
      for (const NodePlan& node : plan_.nodes) {
        if (node.role == proto::WORKER && probe.has_probe() && !asked_.contains(node.site))
          Ask(node.site, probe);
      }
      RETURN_IF_ERROR(AwaitAnswers());
    }
    for (int site = 0; site < std::ssize(plan_.sites); ++site) {
      if (const absl::Status& lost = fleet_.sites()[site].lost; !lost.ok())
        Note(site, ExitStatusFor(lost), lost.message());
    }
    return Report(output);
  }

 private:
  void Ask(int site, AgentMessage question) {
    if (!fleet_.sites()[site].is_live()) return;
    fleet_.Send(site, std::move(question));
    asked_.insert(site);
  }

  absl::Status AwaitAnswers() {
    const absl::Duration limit = plan_.SetUpTimeout();
    for (const absl::Time deadline = MonotonicNow() + limit;
         !asked_.empty() && MonotonicNow() < deadline;) {
      ASSIGN_OR_RETURN(const std::vector<Fleet::Event> events, poll_());
      for (const auto& [site, message] : events) {
        asked_.erase(site);
        for (const proto::Outcome& problem : message.findings().problems())
          Note(site, problem.exit_status(), problem.reason());
        if (!message.findings().listening().has_port()) continue;
        AgentMessage::Probe::Target& target = *probe_.mutable_probe()->add_targets();
        target.set_host_label(fleet_.sites()[site].label);
        *target.mutable_address() = message.findings().listening();
      }
    }
    for (const int site : std::exchange(asked_, {}))
      Note(site, kExitFailed, "its check did not finish within " + DurationText(limit));
    return absl::OkStatus();
  }

  void Note(int site, int exit_status, std::string_view problem) {
    problems_.emplace(fleet_.sites()[site].label, problem);
    only_bad_input_ = only_bad_input_ && exit_status == kExitBadInput;
  }

  absl::Status Report(JobOutput& output) const {
    if (problems_.empty()) return absl::OkStatus();
    std::string summary = absl::StrCat(problems_.begin()->first, ": ", problems_.begin()->second);
    if (problems_.size() > 1) {
      std::set<std::string> hosts;
      for (const auto& [host, problem] : problems_) {
        output.Say(absl::StrCat(host, ": ", problem), Console::Stream::kError);
        hosts.insert(host);
      }
      summary = absl::StrCat(problems_.size(), " problems, listed above, on ",
                             absl::StrJoin(hosts, ", "), "; the first is ", summary);
    }
    return only_bad_input_ ? BadInput(summary) : Failure(summary);
  }

  const LaunchPlan& plan_;
  Fleet& fleet_;
  const Poll& poll_;
  std::set<int> asked_;
  AgentMessage probe_;
  std::set<std::pair<std::string, std::string>> problems_;  // Host and problem.
  bool only_bad_input_ = true;
};

}  // namespace

AgentMessage CheckFor(const LaunchPlan& plan, int site) {
  AgentMessage message;
  AgentMessage::Check& check = *message.mutable_check();
  std::error_code error;
  check.set_folder(plan.sync_folder.empty() ? std::filesystem::current_path(error).string()
                                            : plan.sync_folder);
  check.set_folder_required(!plan.sync_folder.empty());
  std::set<std::string> paths;
  for (const NodePlan& node : plan.nodes) {
    if (node.site != site) continue;
    if (node.role == proto::SERVER) {
      check.set_has_servers(true);
      check.mutable_server_environment()->Assign(node.environment.begin(), node.environment.end());
    } else if (node.role == proto::WORKER) {
      const proto::Job& job = plan.job;
      for (const std::string& path : {job.data_train(), job.data_val(), job.label_train(),
                                      job.label_val(), job.data_train_idx(), job.data_val_idx()}) {
        // A worker that joins has no rank yet.
        if (!path.empty() && !(plan.invitation && IsSharded(path)))
          paths.insert(ShardPath(path, node.rank % job.num_shards()));
      }
      if (node.is_users_program && !node.command[0].starts_with("lockstep"))
        check.set_program(node.command[0]);
      check.mutable_worker_environment()->Assign(node.environment.begin(), node.environment.end());
    }
  }
  check.mutable_readable()->Assign(paths.begin(), paths.end());
  return message;
}

absl::Status CheckHosts(const LaunchPlan& plan, Fleet& fleet, JobOutput& output,
                        const std::function<absl::StatusOr<std::vector<Fleet::Event>>()>& poll) {
  return Preflight(plan, fleet, poll).Run(output);
}

}  // namespace lockstep
