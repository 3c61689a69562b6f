#include "data/csv.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "base/unicode.h"
#include "data/csv_dates.h"
#include "data/csv_rows.h"
#include "data/csv_table.h"
#include "data/csv_warnings.h"

namespace lockstep {
namespace {

// The columns that the model gets.
struct Selection {
  std::vector<int> features;
  std::optional<int> label;
  std::vector<std::string> classes;  // If the labels are words.
};

// Line numbers, kept only where they jump.
class RowLines {
 public:
  void Add(int64_t row, int64_t line) {
    if (jumps_.empty() || Of(row) != line) jumps_[row] = line;
  }
  int64_t Of(int64_t row) const {
    const auto [first_row, first_line] = *std::prev(jumps_.upper_bound(row));
    return first_line + row - first_row;
  }

 private:
  std::map<int64_t, int64_t> jumps_;
};

absl::StatusOr<int> FindColumn(const CsvTable& table, std::string_view wanted,
                               bool may_be_number = true) {
  wanted = absl::StripAsciiWhitespace(wanted);
  std::vector<std::string> names;
  for (const CsvTable::Column& column : table.columns) names.push_back(column.name);
  if (std::ranges::count(names, wanted) > 1)
    return BadInput(table.path, " has several columns called ", Quoted(wanted), "; give a number");
  auto found = std::ranges::find(names, wanted);
  if (found == names.end())
    found = std::ranges::find_if(names, [&](const std::string& name) {
      return FoldedText(name).value_or(name) == FoldedText(wanted).value_or(std::string(wanted));
    });
  if (found != names.end()) return static_cast<int>(found - names.begin());
  const int count = static_cast<int>(names.size());
  if (int number = 0;
      may_be_number && absl::SimpleAtoi(wanted, &number) && number >= -count && number < count)
    return (number + count) % count;
  std::erase(names, "");
  if (!table.has_header() && !absl::StrContains("-0123456789", wanted.substr(0, 1)))
    return BadInput(
        table.path, " has no header, and so no column ", Quoted(wanted),
        "; add the header, or give --label_column and --feature_columns as numbers from 0");
  if (!std::ranges::all_of(names,
                           [](const std::string& name) { return FoldedText(name).has_value(); }))
    return BadInput(table.path, " has no column ", Quoted(wanted),
                    ", but its header is not UTF-8 and probably Windows-1252; save it as \"CSV "
                    "UTF-8\", or give the column's number");
  return BadInput(table.path, " has no column ", Quoted(wanted), " among its ", count,
                  table.has_header() ? "" : ", and no header, which needs a name that is no number",
                  Suggestion(wanted, names));
}

// pandas writes its row numbers first, under no name.
bool IsFeature(const CsvTable& table, int column) {
  return table.columns[column].is_numeric() &&
         !(column == 0 && table.has_header() && table.columns[0].name.empty());
}

absl::StatusOr<std::optional<int>> LabelColumn(const CsvTable& table, const DataRequest& request,
                                               std::vector<std::string>& notes) {
  const int count = static_cast<int>(table.columns.size());
  const bool is_wanted = request.Wants(kLabelField);
  // A table to predict for has a label among its numbers only if it has a column to spare.
  const int64_t spare = std::ranges::count_if(std::views::iota(0, count),
                                              std::bind_front(IsFeature, std::cref(table))) -
                        request.features;
  if (!is_wanted && (spare <= 0 || !request.job.feature_columns().empty())) return std::nullopt;
  if (!request.job.label_column().empty()) return FindColumn(table, request.job.label_column());
  if (const absl::StatusOr<int> named = FindColumn(table, kLabelField); named.ok()) return *named;
  if (is_wanted) return count - 1;
  if (request.features == 0 || table.has_header()) return std::nullopt;
  notes.push_back(absl::StrCat(
      "warning: ", table.path,
      " has more columns than the model has features, so its last is taken for the label"));
  return count - 1;
}

// Other data than training's may have its columns in another order.
absl::StatusOr<Selection> SelectByName(const CsvTable& table, const DataRequest& request,
                                       std::vector<std::string>& notes) {
  Selection selection;
  for (const std::string& name : std::span(request.columns).first(request.columns.size() - 1)) {
    ASSIGN_OR_RETURN(selection.features.emplace_back(),
                     FindColumn(table, name, /*may_be_number=*/false));
  }
  if (!request.Wants(kLabelField)) return selection;
  if (request.columns.back().empty()) {
    ASSIGN_OR_RETURN(selection.label, LabelColumn(table, request, notes));
  } else {
    ASSIGN_OR_RETURN(selection.label,
                     FindColumn(table, request.columns.back(), /*may_be_number=*/false));
  }
  return selection;
}

// As Dataset::Field has them. None unless they tell the columns apart.
std::vector<std::string> NamesOf(const CsvTable& table, const Selection& selection) {
  std::map<std::string_view, int> uses = {{"", 2}};
  for (const CsvTable::Column& column : table.columns) ++uses[column.name];
  std::vector<int> used = selection.features;
  if (selection.label) used.push_back(*selection.label);
  std::vector<std::string> names;
  for (const int column : used) {
    if (uses[names.emplace_back(table.columns[column].name)] > 1) return {};
  }
  if (!selection.label) names.emplace_back();
  return names;
}

absl::StatusOr<Selection> Select(const CsvTable& table, const DataRequest& request,
                                 std::vector<std::string>& notes) {
  std::ranges::copy(table.notes, std::back_inserter(notes));
  const bool guesses_features = request.job.feature_columns().empty() && request.columns.empty();
  for (int i = 0; i < std::ssize(table.columns); ++i)
    WarnOfColumn(table, i, guesses_features && IsFeature(table, i), notes);
  if (request.job.window() > 0) RETURN_IF_ERROR(WarnOfDates(table, notes));
  if (!request.columns.empty() && table.has_header()) return SelectByName(table, request, notes);
  Selection selection;
  ASSIGN_OR_RETURN(selection.label, LabelColumn(table, request, notes));
  for (const std::string_view name :
       absl::StrSplit(request.job.feature_columns(), ',', absl::SkipWhitespace())) {
    ASSIGN_OR_RETURN(selection.features.emplace_back(), FindColumn(table, name));
  }
  for (int i = 0; request.job.feature_columns().empty() && i < std::ssize(table.columns); ++i) {
    const CsvTable::Column& column = table.columns[i];
    if (i == selection.label && request.job.window() == 0) continue;
    if (IsFeature(table, i)) {
      selection.features.push_back(i);
    } else if (i != selection.label && column.numbers + column.texts > 0) {
      notes.push_back(
          absl::StrCat("Ignored ", table.ColumnName(i), " of ", table.path,
                       column.is_numeric() ? ", which has no name" : ", which holds no numbers"));
    }
  }
  if (selection.features.empty())
    return BadInput(table.path,
                    " has no column of numbers besides the label; for a series, give --window");
  if (!request.Wants(kLabelField)) selection.label.reset();
  notes.push_back(
      absl::StrCat(table.path, ": ", Count(table.rows, "row"), " with ",
                   Count(std::ssize(selection.features), "feature"),
                   selection.label ? "; the label is " + table.ColumnName(*selection.label) : ""));
  return selection;
}

// Folders or --classes may have given the classes names such as 7.
bool HoldsClasses(const CsvTable::Column& label, const DataRequest& request) {
  return !label.is_numeric() || !request.job.classes().empty() ||
         std::ranges::any_of(request.classes, [](const std::string& name) {
           return ParseCsvNumber(name, '.').has_value();
         });
}

absl::StatusOr<DataRequest> WithNamedClasses(DataRequest request) {
  if (request.job.classes().empty()) return request;
  std::vector<std::string> classes = absl::StrSplit(request.job.classes(), ',');
  std::set<std::string_view> seen;
  for (std::string& name : classes) {
    absl::StripAsciiWhitespace(&name);
    if (name.empty() || !seen.insert(name).second)
      return BadInput("--classes has ", name.empty() ? "an empty name" : Quoted(name) + " twice");
  }
  if (!request.classes.empty() && request.classes != classes)
    return BadInput("--classes differs from those that the model was trained on; leave it out");
  request.classes = classes;
  return request;
}

absl::StatusOr<std::vector<std::string>> ClassesOf(const CsvTable& table, int column) {
  constexpr size_t kMaxClasses = 100'000;
  std::set<std::string, std::less<>> classes;
  ASSIGN_OR_RETURN(CsvRows rows, CsvRows::Open(table.path, table.separator));
  while (rows.Next()) {
    if (table.HoldsValues(rows.line_number()) && !rows.CellAt(column).empty())
      classes.emplace(rows.CellAt(column));
    if (classes.size() > kMaxClasses)
      return BadInput(table.path, ": the label, ", table.ColumnName(column), ", has more than ",
                      kMaxClasses, " different words");
  }
  return std::vector(classes.begin(), classes.end());
}

std::string Found(std::string_view cell) { return cell.empty() ? "nothing" : Quoted(cell); }

std::string WhyNoLabel(std::string_view cell, bool is_class, const DataRequest& request) {
  const std::string_view classes =
      request.job.classes().empty() ? "a class of the training data" : "one of --classes";
  const bool is_guessed = request.training && request.job.label_column().empty();
  return absl::StrCat(
      "expected ", is_class ? classes : "a number", ", found ", Found(cell),
      is_class || cell.empty() ? "" : "; if these are classes, name them all with --classes",
      is_guessed ? "; if this column is not the label, give --label_column" : "");
}

// Writes each row's features, and then its label, as doubles.
absl::StatusOr<Bytes> Convert(const CsvTable& table, const Selection& selection,
                              const DataRequest& request, RowLines& lines) {
  std::vector<int> columns = selection.features;
  if (selection.label) columns.push_back(*selection.label);
  ASSIGN_OR_RETURN(const char decimal, table.DecimalMark(columns, request.job));
  ASSIGN_OR_RETURN(CsvRows rows, CsvRows::Open(table.path, table.separator));
  std::map<std::string_view, double> numbers;
  for (const std::string& name : selection.classes) numbers.emplace(name, numbers.size());
  SpillBuffer values;
  int64_t row = 0;
  while (rows.Next()) {
    if (!table.HoldsValues(rows.line_number())) continue;
    lines.Add(row++, rows.line_number());
    for (size_t i = 0; i < columns.size(); ++i) {
      const std::string_view cell = rows.CellAt(columns[i]);
      const bool is_label = i == selection.features.size();
      const bool is_class = is_label && !selection.classes.empty();
      const auto known = is_class ? numbers.find(cell) : numbers.end();
      std::optional<double> value = is_class ? std::nullopt : ParseCsvNumber(cell, decimal);
      if (known != numbers.end()) value = known->second;
      if (!value && is_label && request.ignores_nan_labels &&
          (cell.empty() || (!is_class && absl::EqualsIgnoreCase(cell, "nan"))))
        value = NAN;
      if (!value) {
        return BadInput(table.path, " line ", rows.line_number(), ", ",
                        table.ColumnName(columns[i]), ": ",
                        is_label ? WhyNoLabel(cell, is_class, request)
                                 : "expected a number, found " + Found(cell));
      }
      RETURN_IF_ERROR(values.Append(BytesOf(*value)));
    }
  }
  RETURN_IF_ERROR(rows.status());
  if (row != table.rows) return BadInput(table.path, " changed while it was read");
  return std::move(values).Finish();
}

}  // namespace

absl::StatusOr<Arrays> ReadCsv(const DataRequest& given) {
  ASSIGN_OR_RETURN(const DataRequest request, WithNamedClasses(given));
  Arrays arrays;
  ASSIGN_OR_RETURN(const CsvTable table, CsvTable::Survey(request));
  if (table.rows == 0) return arrays;
  ASSIGN_OR_RETURN(Selection selection, Select(table, request, arrays.notes));
  if (selection.label && HoldsClasses(table.columns[*selection.label], request)) {
    ASSIGN_OR_RETURN(selection.classes, request.classes.empty() ? ClassesOf(table, *selection.label)
                                                                : request.classes);
  }
  RowLines lines;
  ASSIGN_OR_RETURN(const Bytes values, Convert(table, selection, request, lines));

  // Windows overlap in the same values.
  const ElementType type = {ElementType::kFloat, sizeof(double)};
  const int64_t features = std::ssize(selection.features);
  const int64_t width = features + (selection.label ? 1 : 0);
  const int64_t window = request.job.window();
  const int64_t samples =
      window == 0 ? table.rows : table.rows - window + (selection.label ? 0 : 1);
  if (samples < 1)
    return BadInput(request.path, " has ", Count(table.rows, "row"),
                    ", too few for --window=", window);
  Array& data = arrays.by_name[std::string(kDataField)];
  data = window == 0 ? Array{{samples, features}, {width, 1}, type, values}
                     : Array{{samples, window, features}, {width, width, 1}, type, values};
  RETURN_IF_ERROR(InContext(request.path, Array::BytesOf(data.shape, type).status()));
  data.names = NamesOf(table, selection);
  if (selection.label) {
    const bool each_step = window > 0 && request.job.window_label() == proto::Job::each;
    Array& label = arrays.by_name[std::string(kLabelField)];
    label = {{samples},
             {width},
             type,
             values.Part(((each_step ? 1 : window) * width + features) * sizeof(double)),
             selection.classes};
    if (each_step) {
      label.shape.push_back(window);
      label.strides.push_back(width);
    }
  }
  arrays.locate = [path = request.path, lines](int64_t sample) {
    return absl::StrCat(path, " line ", lines.Of(sample));
  };
  return arrays;
}

}  // namespace lockstep
