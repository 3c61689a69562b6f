#include "scheduler/opening.h"

#include <map>
#include <numeric>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "base/unicode.h"
#include "job/fields.h"
#include "job/job.h"
#include "protocol/plan.h"

namespace lockstep {
namespace {

int64_t Total(std::span<const int64_t> shards) {
  return std::accumulate(shards.begin(), shards.end(), int64_t{0});
}

// "8 x 128", or "2 x 22 + 4 x 21"
std::string SliceSizesText(const proto::Plan& plan) {
  const int64_t slices = plan.slice_workers_size();
  const int64_t size = plan.global_batch_size() / slices;
  const int64_t larger = plan.global_batch_size() % slices;
  if (larger == 0) return absl::StrCat(slices, " x ", size);
  return absl::StrCat(larger, " x ", size + 1, " + ", slices - larger, " x ", size);
}

void LogClasses(Context& context, const proto::Field& field) {
  constexpr int kMostListed = 20;
  const int outputs = field.class_samples_size();
  int count = field.classes().empty() ? outputs : std::min(outputs, field.classes_size());
  while (field.classes().empty() && count > 1 && field.class_samples(count - 1) == 0) --count;
  std::vector<std::string> listed;
  for (int i = 0; i < std::min(count, kMostListed); ++i)
    listed.push_back(
        absl::StrCat(field.classes().empty() ? absl::StrCat(i) : Quoted(field.classes(i)), " (",
                     field.class_samples(i), ")"));
  context.Log("Classes (samples): ", absl::StrJoin(listed, ", "),
              count > kMostListed ? absl::StrCat(" and ", count - kMostListed, " more") : "",
              count < outputs ? absl::StrCat("; the model has ", outputs, " (--num_classes)") : "");
  for (int i = 0; !field.classes().empty() && i < count; ++i) {
    if (field.class_samples(i) > 0) continue;
    context.Warn("the class ", Quoted(field.classes(i)),
                 " has no training samples, so it cannot be learned");
    return;
  }
}

void WarnOfTwins(Context& context, const proto::Field& field) {
  int warnings_left = 5;
  std::map<std::string, std::string_view> by_folded;
  for (const std::string& name : field.classes()) {
    std::string folded = FoldedText(name).value_or(name);
    std::erase_if(folded, [](char c) { return c == ' ' || c == '_'; });
    if (const auto [first, is_new] = by_folded.emplace(folded, name);
        !is_new && warnings_left-- > 0)
      context.Warn(Quoted(first->second), " and ", Quoted(name),
                   " count as two classes, but differ only in case, in spacing or in how an accent "
                   "is encoded");
  }
}

}  // namespace

void LogFields(Context& context, const Workload& workload) {
  for (const proto::Field& field : workload.model.fields()) {
    if (!field.class_samples().empty()) LogClasses(context, field);
    if (field.name() != "data") WarnOfTwins(context, field);
    if (field.mean_size() == 1)
      context.Log(absl::StrFormat("Standardized the %s, whose mean is %g and whose deviation is %g",
                                  field.name(), field.mean(0), field.deviation(0)));
    if (field.mean_size() > 1)
      context.Log("Standardized each of the ", field.mean_size(), " features");
  }
}

void NoteMxnetDefaults(Context& context) {
  const proto::Job& job = context.job;
  if (job.network().empty()) return;
  std::vector<std::string> defaults;
  const bool has_momentum = job.optimizer() == proto::Job::sgd;
  if (has_momentum && !WasGiven(job, "mom")) defaults.emplace_back("--mom=0.9");
  if (!WasGiven(job, "wd")) defaults.emplace_back("--wd=0.0001");
  if (!WasGiven(job, "batch_size") && !WasGiven(job, "global_batch_size") &&
      job.network() == "resnet")
    defaults.emplace_back("--batch_size=128");
  if (!defaults.empty())
    context.Log("MXNet's scripts have other defaults; to train as they do, give ",
                absl::StrJoin(defaults, " "));
}

void LogModel(Context& context, const Workload& workload, std::string_view origin) {
  int64_t parameters = 0;
  int64_t frozen = 0;
  for (const proto::TensorSpec& tensor : workload.layout.tensors()) {
    if (tensor.kind() == proto::TensorSpec::TABLE)
      context.Log("Table ", tensor.name(), ": ", Count(tensor.shape(0), "row"), " of ",
                  tensor.shape(1), ", row-sparse, on the servers");
    if (tensor.kind() < proto::TensorSpec::WEIGHT) continue;
    parameters += NumValues(tensor.shape());
    if (tensor.is_frozen()) frozen += NumValues(tensor.shape());
  }
  context.Log("Model ", workload.model.model_name(), ": ", Count(parameters, "parameter"), " in ",
              Count(workload.layout.num_chunks(), "chunk"), ", starting from ",
              context.job.init_from().empty() ? origin : context.job.init_from());
  if (frozen > 0)
    context.Log("Frozen: ", Count(frozen, "parameter"), ", so that ", parameters - frozen,
                " are trained");
}

void LogData(Context& context, const proto::Plan& plan, const std::vector<int64_t>& val_shards) {
  const proto::Job& job = context.job;
  const Roster& roster = context.roster;
  const int64_t samples = Total(plan.shard_samples());
  const std::string source = UsesSample(job)   ? "the bundled sample of Fashion-MNIST"
                             : job.benchmark() ? "random numbers"
                                               : job.data_train();
  context.Log("Data: ", Count(samples, "sample"), " from ", source, "; ",
              val_shards.empty() ? "no validation" : Count(Total(val_shards), "validation sample"));
  std::set<int> readers;
  for (const Member& worker : roster.workers()) {
    if (worker.ready)
      readers.insert(DataThreads(job, roster.CoresOf(worker),
                                 static_cast<int>(roster.GpusOf(worker, job).size())));
  }
  if (readers != std::set{1})
    context.Log("Reading ahead on ", absl::StrJoin(readers, " or "),
                " threads for each device (--data_nthreads)");
  std::set<std::string> said;
  for (const Member& worker : roster.workers()) {
    if (!worker.ready) continue;
    for (const std::string& note : worker.ready->notes()) {
      if (said.insert(note).second) context.Log(note);
    }
  }
  if (job.num_examples() != 0 && job.num_examples() != samples) {
    context.Warn("--num_examples is ", job.num_examples(), ", but the data holds ", samples,
                 " samples; the job follows the data");
  }
  if (!IsSharded(job.data_train())) return;
  int64_t dropped = 0;
  int64_t repeated = 0;
  for (int shard = 0; shard < plan.shard_samples_size(); ++shard) {
    context.Log("Shard ", shard, ": ", Count(plan.shard_samples(shard), "sample"), " in ",
                ShardPath(job.data_train(), shard));
    const int64_t surplus = SamplesTaken(plan, shard) - plan.shard_samples(shard);
    (surplus > 0 ? repeated : dropped) += std::abs(surplus);
  }
  context.Log("Shards (--uneven ", FieldText(job, "uneven"), "): a budget of ",
              Count(plan.budget(), "step"), "; each epoch has ", samples - dropped,
              " samples used, ", dropped, " dropped, ", repeated, " repeated");
}

void WarnOfFlagsThatScriptsIgnore(Context& context, bool is_strict) {
  static const std::set<std::string_view> kUsed = {
      "gc_threshold", "gc_type",       "global_batch_size",
      "init_from",    "max_staleness", "num_classes",
      "seed",         "slices",        "threads"};
  if (context.job.resume()) return;
  // A job without data has been given the rate and the momentum that suit the built-in sample.
  proto::Job sample;
  const bool has_sample_rate = FitToWorkers(1, sample).ok() && sample.lr() == context.job.lr() &&
                               sample.mom() == context.job.mom();
  std::vector<std::string> ignored;
  for (const std::string& flag : context.job.given()) {
    if (has_sample_rate && (flag == "lr" || flag == "mom")) continue;
    if ((ShapesWeights(flag) || flag == "gpus") && !kUsed.contains(flag) &&
        (flag != "clip_norm" || is_strict))
      ignored.push_back("--" + flag);
  }
  if (ignored.empty()) return;
  context.Warn(ListOfNames(ignored), ignored.size() == 1 ? " has" : " have",
               " no effect on a script, which has its own model, data and optimizer; its own flags "
               "go after its name");
}

void LogNodes(Context& context, proto::Ready::Kind kind) {
  const proto::Job& job = context.job;
  const Roster& roster = context.roster;
  std::set<std::string> hosts;
  std::set<std::string> devices;
  std::string why_no_shared_memory;
  int64_t shared = 0;
  for (const Member& node : roster.nodes()) {
    if (!node.set_up) continue;
    hosts.insert(node.host);
    shared += node.set_up->servers_in_shared_memory();
    if (!node.set_up->why_no_shared_memory().empty()) {
      why_no_shared_memory =
          absl::StrCat(node.Description(), ": ", node.set_up->why_no_shared_memory());
    }
  }
  for (const Member& worker : roster.workers()) {
    if (worker.ready && worker.ready->has_device()) devices.insert(worker.ready->device());
  }
  context.Log(Count(std::ssize(roster.workers()), "worker"), " and ",
              Count(std::ssize(roster.servers()), "server"), " on ",
              Count(std::ssize(hosts), "host"),
              devices.empty() ? ""
                              : absl::StrCat("; device ", absl::StrJoin(devices, ", "), ", ",
                                             Count(job.threads(), "thread"), " a worker"));
  for (const Member& worker : roster.workers()) {
    const std::vector<int> gpus = worker.ready ? roster.GpusOf(worker, job) : std::vector<int>();
    if (!gpus.empty())
      context.Log(worker.Description(), gpus.size() == 1 ? " uses GPU " : " uses GPUs ",
                  absl::StrJoin(gpus, ","));
  }
  if (job.kv_store() == "dist_async" && kind == proto::Ready::PROGRAM)
    context.Log("Asynchronous: a script applies each sum at once, so its weights lack no update");
  if (job.kv_store() == "dist_async" && kind != proto::Ready::PROGRAM)
    context.Log("Asynchronous: a worker's weights may lack up to ",
                Count(job.max_staleness(), "update"), ", so no two runs give the same bits");
  if (job.gc_type() != "none")
    context.Log("Gradients are compressed to ", job.gc_type(),
                ", so the bits depend on the workers");
  if (job.fast_math()) context.Warn("with --fast_math, GPUs do not give the same bits twice");
  const int64_t links = std::ssize(roster.workers()) * std::ssize(roster.servers());
  const std::string tcp = job.encrypt() ? "encrypted TCP" : "TCP";
  context.Log("Tensors travel over ", shared == links ? "shared memory"
                                      : shared == 0
                                          ? tcp
                                          : absl::StrCat("shared memory on ", shared, " of ", links,
                                                         " links and ", tcp, " on the others"));
  if (!why_no_shared_memory.empty())
    context.Warn(why_no_shared_memory, "; using TCP, which is slower");
  if (devices.size() > 1) {
    context.Warn("the workers' processors differ (", absl::StrJoin(devices, "; "),
                 "), so the weights' last bits depend on which worker runs which slice");
  }
}

void LogSteps(Context& context, const proto::Plan& plan) {
  const proto::Job& job = context.job;
  if (plan.shard_samples_size() == 1) {
    context.Log("Batch: global batch ", plan.global_batch_size(), " = ", SliceSizesText(plan),
                " (slices x samples)");
  } else {
    context.Log("Batch: global batch ", job.global_batch_size(), " in ",
                Count(job.slices(), "slice"), ", shared among the shards; the largest slice has ",
                Count(LargestSlice(plan), "sample"));
  }
  const int64_t last = SamplesOfStep(plan, plan.budget() - 1);
  context.Log("Plan: ", Count(plan.budget(), "step"), " an epoch",
              last < plan.global_batch_size()
                  ? absl::StrCat(" (the last with ", Count(last, "sample"), ")")
                  : "",
              ", ", Count(job.num_epochs(), "epoch"), ", ",
              Count(plan.budget() * job.num_epochs(), "update"), " in all");

  if (const int64_t idle = std::ssize(context.roster.workers()) - plan.slice_workers_size();
      idle > 0) {
    context.Warn("with ", Count(plan.slice_workers_size(), "slice"), ", ", Count(idle, "worker"),
                 " will stand by; more --slices would use them");
  }
}

}  // namespace lockstep
