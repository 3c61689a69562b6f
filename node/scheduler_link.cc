#include "node/scheduler_link.h"

#include <glog/logging.h>
#include <unistd.h>

#include "base/host.h"
#include "base/limits.h"
#include "base/text.h"
#include "job/job.h"

namespace lockstep {

absl::StatusOr<Uplink> ConnectToScheduler(Network& network, const NodeOptions& options) {
  return Uplink::Connect(network, Uplink::Head::kScheduler, options.scheduler_host,
                         options.scheduler_port, StartTimeout(options.job),
                         NodeTimeout(options.job));
}

proto::Control Registration(proto::Role role, const NodeOptions& options) {
  proto::Control message;
  proto::Register& registration = *message.mutable_registration();
  registration.set_role(role);
  if (options.rank) registration.set_rank(*options.rank);
  registration.set_host_name(options.host_label.empty() ? HostName() : options.host_label);
  registration.set_pid(getpid());
  registration.set_core_pool(CorePool());
  registration.set_cores(UsableCores());
  for (const MemoryLimit& found : MemoryLimit::OfThisProcess()) {
    proto::MemoryLimit& limit = *registration.add_memory_limits();
    limit.set_pool(absl::StrCat(MachineId(), " ", found.cgroup));
    limit.set_bytes(found.bytes);
    limit.set_is_cgroup(found.cgroup != 0);
  }
  *registration.mutable_job() = options.job;
  return message;
}

int ExitStatusAfter(const proto::Outcome& stop, const NodeOptions& options) {
  if (stop.exit_status() == 0) {
    LOG(INFO) << "the job has finished";
  } else if (options.launched) {  // The launcher's terminal has the reason from the scheduler.
    LOG(INFO) << "stopped by the scheduler: " << Printable(stop.reason());
  } else {
    LOG(ERROR) << Printable(stop.reason());
  }
  return stop.exit_status();
}

}  // namespace lockstep
