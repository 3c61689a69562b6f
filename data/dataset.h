#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file_watch.h"
#include "base/random.h"
#include "base/shape.h"
#include "base/status.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr std::string_view kDataField = "data";
inline constexpr std::string_view kLabelField = "label";

// Takes planar pixels to what the model sees: (pixel - mean) / deviation, by channel.
struct PixelScaling {
  // `planes` is one sample, [channels, positions].
  void Apply(std::span<float> planes) const;

  std::vector<float> mean = {0};  // For each channel.
  std::vector<float> deviation = {255};
};

// Numbered samples, each with the same named arrays. All const methods are thread-safe.
class Dataset {
 public:
  struct Field {
    std::string name;
    Shape shape;  // Of one sample.
    // If the data has them: the classes behind a label's 0, 1, ..., or for `data` a table's
    // columns, with the label's last, or "" for none.
    std::vector<std::string> names;
    // If set, ReadCompact may give bytes, from which this makes the very floats that Read gives. It
    // has at most 3 channels, and only `data` has it.
    std::optional<PixelScaling> byte_scaling;
  };

  enum class Form : uint8_t { kFloats, kBytes };

  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;

  // What the model is to see. `random` belongs to this sample and epoch, and decides augmentation.
  virtual absl::Status Read(int64_t sample, int field, Random random,
                            std::span<float> values) const = 0;
  // The stored numbers, exactly and unscaled: for classes and ids.
  virtual absl::Status ReadExact(int64_t sample, int field, std::span<double> values) const = 0;

  // For a field with a `byte_scaling`. Fills `bytes` if bytes can hold this sample, so that a
  // quarter as much travels to a device, and else `values` as Read does. Says which it filled.
  virtual absl::StatusOr<Form> ReadCompact(int64_t sample, int field, Random random,
                                           std::span<uint8_t> bytes, std::span<float> values) const;

  // The values that Fingerprint sums up. Checkpoints hold that sum, so they must never change, even
  // if those of Read do.
  virtual absl::Status ReadForFingerprint(int64_t sample, int field,
                                          std::span<float> values) const {
    return Read(sample, field, Random(), values);
  }

  // Where to find a sample, for a message: "train.rec: record 7 at offset 1024".
  virtual std::string Locate(int64_t sample) const = 0;
  // For a table of predictions: its file's path, if it has a file of its own, or else its number.
  virtual std::string NameOf(int64_t sample) const { return absl::StrCat(sample); }

  // What was guessed, scaled or left out, as sentences for the log.
  std::vector<std::string> notes;
  // Those that samples are read from as they are needed, but for a folder's images.
  std::vector<std::shared_ptr<const FileWatch>> files;
};

// What to open, and how.
struct DataRequest {
  struct Wanted {
    std::string name;
    bool optional = false;
  };

  bool Wants(std::string_view name) const;

  std::string path;
  std::string label_path;  // From a flag, or empty.
  std::string index_path;
  bool training = false;  // Only training data is augmented.
  std::vector<Wanted> wanted;
  Shape usual_shape;  // Of the model's input `data`.
  // The names in the training data's fields, for validation data to follow.
  std::vector<std::string> classes;
  std::vector<std::string> columns;
  // The model's labels are known to be plain numbers, so a class called 7 is the label 7.
  bool has_numbered_labels = false;
  bool ignores_nan_labels = false;
  int64_t features = 0;  // How many a table had, if that is known.
  proto::Job job;        // The other data flags.
};

// For data whose `classes` have names, where the model's labels are numbers.
std::string OrderWarning(const std::string& path, const std::vector<std::string>& classes);

// Recognises the format by its content.
absl::StatusOr<std::unique_ptr<Dataset>> OpenDataset(const DataRequest& request);

// A checksum of a few samples, which tells copies of a data set from different ones. With
// `any_order`, that of a sample's values does not matter.
absl::StatusOr<uint32_t> Fingerprint(const Dataset& dataset, bool any_order = false);

// A file of float32 has only the nearest value to a fraction.
inline bool IsIgnored(double value, std::optional<double> ignored) {
  return ignored && (value == *ignored || value == static_cast<float>(*ignored) ||
                     (std::isnan(value) && std::isnan(*ignored)));
}

// Checks that every value of `field` is `ignored`, or a whole number below `limit`, which counts
// `meaning`.
absl::Status CheckIndices(const Dataset& dataset, int field, int64_t limit,
                          std::string_view meaning, std::optional<double> ignored = std::nullopt);

}  // namespace lockstep
