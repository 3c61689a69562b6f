#include "data/synthetic.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

class SyntheticDataset : public Dataset {
 public:
  SyntheticDataset(std::vector<SyntheticField> fields, int64_t size)
      : fields_(std::move(fields)), size_(size) {
    for (const SyntheticField& field : fields_) {
      const Random random = Random().For(field.name);
      std::vector<float>& pool = pools_.emplace_back(NumValues(field.shape) + kOffsets);
      for (size_t i = 0; i < pool.size(); ++i) pool[i] = random.Uniform(i);
    }
  }

  int64_t size() const override { return size_; }

  std::vector<Field> fields() const override {
    std::vector<Field> fields;
    for (const SyntheticField& field : fields_) fields.push_back({field.name, field.shape});
    return fields;
  }

  absl::Status Read(int64_t sample, int field, Random /*random*/,
                    std::span<float> values) const override {
    std::copy_n(&pools_[field][sample % kOffsets], values.size(), values.begin());
    return absl::OkStatus();
  }

  absl::Status ReadExact(int64_t sample, int field, std::span<double> values) const override {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::floor(pools_[field][sample % kOffsets + i] *
                             static_cast<double>(fields_[field].index_limit));
    }
    return absl::OkStatus();
  }

  std::string Locate(int64_t sample) const override {
    return absl::StrCat("random sample ", sample);
  }

 private:
  static constexpr int64_t kOffsets = 1 << 16;  // A sample is the run of the pool at one of these.

  const std::vector<SyntheticField> fields_;
  const int64_t size_;
  std::vector<std::vector<float>> pools_;
};

}  // namespace

std::unique_ptr<Dataset> MakeSyntheticDataset(std::vector<SyntheticField> fields, int64_t size) {
  return std::make_unique<SyntheticDataset>(std::move(fields), size);
}

}  // namespace lockstep
