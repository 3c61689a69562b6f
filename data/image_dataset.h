#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace lockstep {

// Encoded images with their labels: what a .rec file and a folder have in common. Only the labels
// and each image's place are held in memory.
class ImageSource {
 public:
  virtual ~ImageSource() = default;

  virtual int64_t size() const = 0;
  // Thread-safe. An error names the place.
  virtual absl::StatusOr<std::string> ReadEncoded(int64_t image) const = 0;
  virtual std::string Locate(int64_t image) const = 0;
  virtual std::string NameOf(int64_t image) const { return absl::StrCat(image); }

  int64_t label_width = 0;    // 0 if there are no labels.
  std::vector<float> labels;  // `label_width` for each image.
  std::vector<std::string> classes;
  std::vector<std::string> notes;
};

// Counts the damaged images that --skip_damaged leaves out, or else makes the first an error.
class DamageLog {
 public:
  explicit DamageLog(const DataRequest& request)
      : path_(request.path), skips_(request.job.skip_damaged()) {}

  // With --skip_damaged an image must be decoded to count as whole; else its start is enough.
  bool skips() const { return skips_; }
  absl::Status CheckImage(std::string_view bytes) const;

  absl::Status Report(const absl::Status& damage);
  void AddNote(std::vector<std::string>& notes) const;

 private:
  const std::string path_;
  const bool skips_;
  int64_t count_ = 0;
  std::string first_;
};

// The label that the training data has for a class of the data in `request`. `own` are the classes
// of that data, which count if there are no others. What is in doubt goes to `notes`.
class ClassNumbers {
 public:
  ClassNumbers(const DataRequest& request, const std::vector<std::string>& own,
               std::vector<std::string>& notes);

  const std::vector<std::string>& classes() const { return classes_; }
  absl::StatusOr<int> Of(const std::string& name) const;

 private:
  const std::string path_;
  std::vector<std::string> classes_;  // Empty if their names are the labels.
  std::map<std::string, int> numbers_;
};

// Decodes and augments the images as they are read.
absl::StatusOr<std::unique_ptr<Dataset>> MakeImageDataset(const DataRequest& request,
                                                          std::unique_ptr<ImageSource> source);

}  // namespace lockstep
