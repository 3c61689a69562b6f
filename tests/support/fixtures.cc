#include "tests/support/fixtures.h"

#include <gflags/gflags.h>
#include <glog/logging.h>
#include <unistd.h>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "job/fields.h"
#include "job/job.h"

namespace lockstep {
namespace {

struct TemporaryFolder {
  TemporaryFolder() { CHECK(mkdtemp(path.data()) != nullptr); }
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
};

}  // namespace

proto::Job JobOf(std::string_view flags, int num_workers) {
  const gflags::FlagSaver saver;
  const std::vector<std::string> words = absl::StrSplit(flags, ' ', absl::SkipEmpty());
  CHECK_EQ(ParseCommandLine(words, JobFlagNames()).status(), absl::OkStatus());
  proto::Job job = JobFromFlags().value();
  CHECK_EQ(FitToWorkers(num_workers, job), absl::OkStatus());
  return job;
}

google::protobuf::RepeatedPtrField<proto::TensorSpec> PlainTensors(int64_t values) {
  google::protobuf::RepeatedPtrField<proto::TensorSpec> tensors;
  tensors.Add()->set_name("loss");
  proto::TensorSpec& weights = *tensors.Add();
  weights.set_name("w");
  weights.set_kind(proto::TensorSpec::WEIGHT);
  weights.add_shape(values);
  weights.set_uniform_bound(1);
  return tensors;
}

std::string WriteTemporary(const std::string& name, std::string_view bytes) {
  static const TemporaryFolder kFolder;
  const std::string path = kFolder.path + "/" + name;
  CHECK_EQ(ReplaceFile(path, {{bytes}}, Durability::kCached), absl::OkStatus());
  return path;
}

}  // namespace lockstep
