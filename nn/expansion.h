#pragma once

#include <google/protobuf/text_format.h>

#include "nn/model_file.h"

namespace lockstep {

// The lines on which a parsed message's fields stand.
class LineFinder {
 public:
  using Tree = google::protobuf::TextFormat::ParseInfoTree;

  LineFinder(const google::protobuf::Descriptor* type, const Tree* tree)
      : type_(type), tree_(tree) {}

  // `index` is -1 for a field that is not repeated.
  int Of(std::string_view field, int index) const;
  LineFinder Inside(std::string_view field, int index) const;

 private:
  const google::protobuf::Descriptor* type_;
  const Tree* tree_;
};

// Fills in the layers, the outputs and the scores of `file`.
absl::Status Expand(const proto::Model& model, const LineFinder& lines, const Variables& variables,
                    ModelFile& file);

}  // namespace lockstep
