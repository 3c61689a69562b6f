#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/loader.h"
#include "nn/build.h"
#include "proto/job.pb.h"
#include "proto/tensor.pb.h"

namespace lockstep {

using Fields = google::protobuf::RepeatedPtrField<proto::Field>;

// The job's model, with its flags applied. `text` stands in for a file that this host may lack.
absl::StatusOr<ModelFile> LoadModel(const proto::Job& job,
                                    const std::optional<std::string>& text = std::nullopt);

// A checksum of the layers and the loss, which a file's comments and layout do not change.
uint32_t Fingerprint(const ModelFile& model);

// The graph without data, for its usual input or for --image_shape.
absl::StatusOr<Graph> BuildWithoutData(const ModelFile& model, const proto::Job& job);

inline bool IsRegression(const proto::Model::Score& loss) {
  return loss.type() == proto::Model::Score::mse || loss.type() == proto::Model::Score::l1;
}

// A data set, and which of its fields feed the graph's inputs.
struct Source {
  int64_t size() const { return dataset == nullptr ? 0 : dataset->size(); }
  Fields fields() const;

  std::unique_ptr<Dataset> dataset;
  std::vector<Loader::Column> columns;
};

// A model and the data that it runs on.
struct Problem {
  // What is known of the data that a model was trained on; see DataRequest.
  struct Training {
    std::vector<std::string> columns;
    int64_t features = 0;
    Fields fields;  // For their classes and their scaling.
  };

  // Opens the job's data, with `shard` in place of {rank}. `of_all` are the fields of all shards,
  // whose classes and columns it is to have, once those are known.
  static absl::StatusOr<Problem> ForTraining(const proto::Job& job, int shard, ModelFile model,
                                             const Fields& of_all = {});
  // Opens `path` as the only data, `val`, and binds it. Without `scores` it needs no labels.
  static absl::StatusOr<Problem> ForInference(const proto::Job& job, const std::string& path,
                                              bool scores, ModelFile model,
                                              const Training& training);

  // Builds the graph for samples like `fields`, checks all data against it, and scales the data
  // as they say.
  absl::Status Bind(const Fields& fields, bool scores = true);

  ModelFile model;
  Source train;
  Source val;
  std::vector<std::string> frozen;  // See BuildOptions.
  std::optional<Graph> graph;       // Once bound.
};

}  // namespace lockstep
