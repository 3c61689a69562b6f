#pragma once

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <string_view>

namespace lockstep {

// Reads protobuf's text format from a file that may be damaged, without printing anything.
inline bool ParseSilently(std::string_view text, google::protobuf::Message& message) {
  class Silence : public google::protobuf::io::ErrorCollector {
    void RecordError(int /*line*/, int /*column*/, std::string_view /*message*/) override {}
  } silence;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&silence);
  parser.SetRecursionLimit(16);
  return parser.ParseFromString(text, &message);
}

}  // namespace lockstep
