// Reads a model file, and expands its blocks and variables into a flat list of layers.

#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "nn/expression.h"
#include "proto/model.pb.h"

namespace lockstep {

template <typename Message>
struct Located {
  Message message;
  int line = 0;
};

struct ModelFile {
  // The layers that a user's cell runs in each step.
  struct CellBlock {
    std::vector<Located<proto::Layer>> layers;
    std::string output;
  };

  // "lenet.model line 7"
  std::string Where(int line) const { return absl::StrCat(path, " line ", line); }

  std::string path;
  std::string name;
  std::vector<Located<proto::Model::Input>> inputs;
  // Each has a unique name and its inputs' full names. None has `set`, `when` or `use`.
  std::vector<Located<proto::Layer>> layers;
  std::map<std::string, CellBlock> cells;  // By the name of the layer.
  std::vector<Located<std::string>> outputs;
  // The loss, then the metrics, each with its input filled in.
  std::vector<Located<proto::Model::Score>> scores;
};

// `settings` replace the values of the file's variables; each must be one of them.
absl::StatusOr<ModelFile> ParseModel(std::string_view text, const std::string& path,
                                     const Variables& settings);

// The text of a built-in model's file, or nothing.
std::optional<std::string_view> BuiltInModel(std::string_view name);
std::vector<std::string> BuiltInModelNames();

}  // namespace lockstep
