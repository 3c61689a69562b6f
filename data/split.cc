#include "data/split.h"

#include <cmath>

#include "base/text.h"

namespace lockstep {
namespace {

class Subset : public Dataset {
 public:
  Subset(std::unique_ptr<Dataset> whole, std::vector<int64_t> samples)
      : whole_(std::move(whole)), samples_(std::move(samples)) {
    notes = whole_->notes;
    files = whole_->files;
  }

  int64_t size() const override { return std::ssize(samples_); }
  std::vector<Field> fields() const override { return whole_->fields(); }

  absl::Status Read(int64_t sample, int field, Random random,
                    std::span<float> values) const override {
    return whole_->Read(samples_[sample], field, random, values);
  }
  absl::Status ReadExact(int64_t sample, int field, std::span<double> values) const override {
    return whole_->ReadExact(samples_[sample], field, values);
  }
  absl::StatusOr<Form> ReadCompact(int64_t sample, int field, Random random,
                                   std::span<uint8_t> bytes,
                                   std::span<float> values) const override {
    return whole_->ReadCompact(samples_[sample], field, random, bytes, values);
  }
  absl::Status ReadForFingerprint(int64_t sample, int field,
                                  std::span<float> values) const override {
    return whole_->ReadForFingerprint(samples_[sample], field, values);
  }
  std::string Locate(int64_t sample) const override { return whole_->Locate(samples_[sample]); }

 private:
  const std::unique_ptr<Dataset> whole_;
  const std::vector<int64_t> samples_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> SplitDataset(const DataRequest& request,
                                                      std::unique_ptr<Dataset> whole) {
  const int64_t size = whole->size();
  if (size == 0) return whole;
  // Sample i of a series has the rows from i to i + window, whose last gives only its label.
  const int64_t window = request.job.window();
  const int64_t held_out =
      std::llround(request.job.val_split() * static_cast<double>(size + window));
  if (window > 0 && (held_out <= window || held_out >= size))
    return BadInput("--val_split=", NumberText(request.job.val_split()), " holds out ", held_out,
                    " of the ", Count(size + window, "row"), " of ", request.path,
                    ", but each part needs more than --window=", window);
  const Random random = Random(request.job.seed()).For("split");
  std::vector<int64_t> samples;
  for (int64_t i = 0; i < size; ++i) {
    const bool is_held_out =
        window > 0 ? i >= size + window - held_out : Shuffled(random, size, i) < held_out;
    const bool is_kept = window > 0 ? i < size - held_out : !is_held_out;
    if (request.training ? is_kept : is_held_out) samples.push_back(i);
  }
  return std::make_unique<Subset>(std::move(whole), std::move(samples));
}

}  // namespace lockstep
