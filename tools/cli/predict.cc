// `lockstep predict`: a trained model's outputs, as an array or as a table.

#include <gflags/gflags.h>

#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "data/npy.h"
#include "tools/cli/commands.h"
#include "tools/cli/inference.h"

DEFINE_string(data, "", "The samples to predict for, or one image. They need no labels.");
DEFINE_string(output, "", "Which of the model's outputs to write. Default: the first.");

namespace lockstep {
namespace {

absl::StatusOr<size_t> ChosenOutput(const ModelFile& model) {
  std::vector<std::string> names;
  for (const auto& [name, line] : model.outputs) names.push_back(name);
  const auto found = FLAGS_output.empty() ? names.begin() : std::ranges::find(names, FLAGS_output);
  if (found == names.end())
    return BadInput("the model has no output ", Quoted(FLAGS_output),
                    Suggestion(FLAGS_output, names));
  return found - names.begin();
}

// Whether a spreadsheet would run it as a formula, or show another number or a date in its place.
bool WouldChange(const std::string& text) {
  const std::string_view bare = absl::StripAsciiWhitespace(text);
  if (double number = 0;
      absl::SimpleAtod(bare, &number) && bare == absl::StrFormat("%.15g", number))
    return bare == "-inf" || bare == "-nan";
  return bare.find_first_of("=+-@") == 0 ||
         (bare.find_first_of("0123456789.(") == 0 &&
          bare.find_first_not_of("0123456789.,+-/:%()eE ") == std::string::npos);
}

std::string Cell(std::string text) {
  if (WouldChange(text)) text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
}

class PredictionWriter {
 public:
  // The first two must outlive it. Without a `separator` it writes an .npy file.
  PredictionWriter(Inference& inference, const NewFile& file, size_t output, std::string separator)
      : inference_(inference), file_(file), output_(output), separator_(std::move(separator)) {}

  absl::Status Write() {
    Shape shape = inference_.ShapeOf(output_);
    shape.insert(shape.begin(), inference_.size());
    unwritten_ = separator_.empty() ? NpyHeader(shape) : Header();
    RETURN_IF_ERROR(
        inference_.Run(output_, std::bind_front(&PredictionWriter::Add, this)).status());
    RETURN_IF_ERROR(file_.Append(unwritten_));
    std::printf("Predicted %s values\n", ShapeText(shape).c_str());
    return absl::OkStatus();
  }

 private:
  std::string Header() const {
    const int64_t values = NumValues(inference_.ShapeOf(output_));
    std::string header = "sample";
    if (inference_.ClassesOf(output_) > 0)
      return absl::StrCat(header, separator_, "prediction", separator_, "probability\n");
    for (int64_t i = 0; i < values; ++i)
      absl::StrAppend(&header, separator_, "prediction", values > 1 ? absl::StrCat("_", i) : "");
    return header + "\n";
  }

  absl::Status AddRow(int64_t sample, std::span<const float> values) {
    const Dataset& dataset = *inference_.problem().val.dataset;
    if (!AllFinite(values))
      return Failure("the prediction for ", dataset.Locate(sample),
                     " is not finite; look for Inf or NaN there");
    unwritten_ += Cell(dataset.NameOf(sample));
    if (inference_.ClassesOf(output_) > 0) {
      const Choice choice = Choice::Of(values);
      if (inference_.LacksName(choice.label) && !std::exchange(has_warned_, true))
        std::fprintf(
            stderr,
            "warning: the model has more classes than its training data had, and "
            "predicts one of those, which is written as a number; train it with --num_classes\n");
      absl::StrAppendFormat(&unwritten_, "%s%s%s%.6g", separator_,
                            Cell(inference_.ClassName(choice.label)), separator_,
                            choice.probability);
    } else {
      for (const float value : values)
        absl::StrAppendFormat(&unwritten_, "%s%.9g", separator_, value);
    }
    unwritten_ += '\n';
    return absl::OkStatus();
  }

  absl::Status Add(int64_t sample, std::span<const float> values) {
    constexpr size_t kWriteBytes = 1 << 16;
    if (separator_.empty()) {
      unwritten_.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    } else {
      RETURN_IF_ERROR(AddRow(sample, values));
    }
    return unwritten_.size() < kWriteBytes ? absl::OkStatus()
                                           : file_.Append(std::exchange(unwritten_, {}));
  }

  Inference& inference_;
  const NewFile& file_;
  const size_t output_;
  const std::string separator_;
  std::string unwritten_;
  bool has_warned_ = false;
};

}  // namespace

absl::StatusOr<int> PredictCommand(const CommandLine& line) {
  ASSIGN_OR_RETURN(const proto::Job job, Inference::JobOf(line));
  if (FLAGS_data.empty() || job.out().empty())
    return BadInput("usage: lockstep predict RUN --data=DATA --out=FILE.csv, or --out=FILE.npy");
  for (const std::string& input : {FLAGS_data, job.init_from(), job.model()}) {
    if (std::error_code error; std::filesystem::equivalent(input, job.out(), error))
      return BadInput("--out would overwrite ", input);
  }
  ASSIGN_OR_RETURN(const auto inference, Inference::Make(job, FLAGS_data, /*scores=*/false));
  ASSIGN_OR_RETURN(const size_t output, ChosenOutput(inference->problem().model));
  ASSIGN_OR_RETURN(NewFile file, NewFile::Make(job.out()));
  const std::string name = absl::AsciiStrToLower(job.out());
  const std::string separator = name.ends_with(".csv") ? "," : name.ends_with(".tsv") ? "\t" : "";
  if (separator.empty() && !name.ends_with(".npy"))
    std::fprintf(stderr,
                 "warning: %s will be an .npy array; for a spreadsheet, end its name in .csv\n",
                 Printable(job.out()).c_str());
  RETURN_IF_ERROR(PredictionWriter(*inference, file, output, separator).Write());
  RETURN_IF_ERROR(file.Commit());
  return 0;
}

}  // namespace lockstep
