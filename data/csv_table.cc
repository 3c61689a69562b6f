#include "data/csv_table.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/text.h"
#include "data/csv_header.h"
#include "data/csv_rows.h"
#include "data/csv_totals.h"

namespace lockstep {
namespace {

constexpr size_t kPreviewRows = 200;
constexpr size_t kPreviewCells = 100'000;
constexpr size_t kFewestPreviewRows = 4;

using Row = CsvRow;

// The start of the file, as it reads with one separator.
struct Preview {
  char separator = ',';
  std::vector<Row> rows;
  size_t width = 0;     // The usual one of rows with numbers.
  int64_t numbers = 0;  // In rows of that width.
  int64_t texts_with_separators = 0;
  absl::Status status;
  bool is_unreadable = false;
};

Preview PreviewWith(const std::string& path, char separator) {
  Preview preview = {separator};
  absl::StatusOr<CsvRows> rows = CsvRows::Open(path, separator);
  size_t cells = 0;
  const auto wants_more = [&] {
    return preview.rows.size() < (cells < kPreviewCells ? kPreviewRows : kFewestPreviewRows);
  };
  while (rows.ok() && wants_more() && rows->Next()) {
    preview.rows.push_back(
        {rows->cells(), rows->line_number(), std::ranges::count_if(rows->cells(), IsCsvNumber)});
    cells += rows->cells().size();
  }
  preview.status = rows.ok() ? rows->status() : rows.status();
  preview.is_unreadable = rows.ok() && rows->is_unreadable();
  std::map<size_t, int> widths;
  for (const Row& row : preview.rows) widths[row.cells.size()] += row.numbers > 0 ? 1 : 0;
  for (const auto& [width, count] : widths) {
    if (count > 0 && (preview.width == 0 || count >= widths[preview.width])) preview.width = width;
  }
  for (const Row& row : preview.rows) {
    if (row.numbers == 0 || row.cells.size() != preview.width) continue;
    preview.numbers += row.numbers;
    // "1,5;2,5" read with commas has the cell "5;2".
    preview.texts_with_separators += std::ranges::count_if(row.cells, [](const std::string& cell) {
      const size_t at = cell.find_first_of(";\t|");
      return at != std::string::npos &&
             (absl::ascii_isdigit(cell[0]) || absl::ascii_isdigit(cell.back()));
    });
  }
  return preview;
}

// The last row without numbers before the first with some: the header, if it is as wide.
const Row* RowAboveNumbers(const Preview& preview) {
  const auto first =
      std::ranges::find_if(preview.rows, [](const Row& row) { return row.numbers > 0; });
  return first == preview.rows.begin() ? nullptr : &*(first - 1);
}

absl::StatusOr<Preview> ChooseSeparator(const std::string& path, std::string_view given) {
  if (given == "tab" || given == "\\t") given = "\t";
  if (given.size() > 1)
    return BadInput("--csv_separator must be one character, or tab, not ", Quoted(given));
  if (!given.empty()) return PreviewWith(path, given[0]);
  Preview commas = PreviewWith(path, ',');
  if (commas.is_unreadable) return commas;
  // Excel's own hint.
  if (const Preview hinted = PreviewWith(path, '=');
      !hinted.rows.empty() && hinted.rows[0].cells.size() == 2 &&
      hinted.rows[0].cells[0] == "sep" && hinted.rows[0].cells[1].size() == 1) {
    return PreviewWith(path, hinted.rows[0].cells[1][0]);
  }
  Preview best = commas;
  for (const char separator : {';', '\t', '|'}) {
    Preview other = PreviewWith(path, separator);
    const bool best_is_wrong = best.texts_with_separators > 0 || best.numbers < other.numbers;
    if (other.width > 1 && other.texts_with_separators == 0 && best_is_wrong)
      best = std::move(other);
  }
  if (best.numbers == 0) {
    if (Preview spaces = PreviewWith(path, ' '); spaces.width > 1) return spaces;
  }
  // "1,5" on each line is two columns, or one with a decimal comma. Only a header can tell.
  if (best.separator == ',' && best.width <= 2) {
    Preview single = PreviewWith(path, ';');
    const auto has_numbers = [](const Row& row) { return row.numbers > 0; };
    if (best.width == 2 && single.width == 1 &&
        single.numbers == std::ranges::count_if(best.rows, has_numbers)) {
      const Row* header = RowAboveNumbers(best);
      if (header == nullptr) {
        return BadInput(path, " line ", best.rows[0].line,
                        " may be two columns, or one with a decimal comma; give --csv_separator=, "
                        "or --csv_decimal=comma");
      }
      if (header->cells.size() == 1) return single;
    }
  }
  return best;
}

void NoteCell(const std::string& cell, int64_t line, CsvTable::Column& column) {
  if (cell.empty()) return;
  const std::optional<double> with_point = ParseCsvNumber(cell, '.');
  const std::optional<double> with_comma =
      cell.find_first_of(".,") == std::string::npos ? with_point : ParseCsvNumber(cell, ',');
  ++(with_point || with_comma ? column.numbers : column.texts);
  column.sum_with_point += with_point.value_or(0);
  column.sum_with_comma += with_comma.value_or(0);
  if (column.numbers + column.texts == 1) column.first_cell = cell;
  // Spreadsheets count days from 1900. These reach from 1954 to 2119.
  const bool is_day = with_point >= 20'000 && with_point <= 80'000;
  const double day = with_point.value_or(0);
  column.may_be_joined_dates = column.may_be_joined_dates && day >= 1900'01'01 &&
                               day <= 2100'12'31 && std::fmod(day, 10'000) <= 12'31 &&
                               std::fmod(day, 100) <= 31;
  column.may_be_days = column.may_be_days && is_day;
  if (is_day && column.numbers > 1)
    column.longest_step =
        std::max(column.longest_step,
                 *with_point >= column.last_number ? *with_point - column.last_number : HUGE_VAL);
  column.last_number = with_point.value_or(0);
  if (with_point == with_comma) return;
  int64_t& first_line = !with_comma   ? column.line_with_point
                        : !with_point ? column.line_with_comma
                                      : column.line_in_doubt;
  if (first_line != 0) return;
  first_line = line;
  if (with_point && with_comma) column.cell_in_doubt = cell;
}

void NoteRow(const std::vector<std::string>& cells, int64_t line, CsvTable& table) {
  ++table.rows;
  for (size_t i = 0; i < cells.size(); ++i) NoteCell(cells[i], line, table.columns[i]);
}

// Goes through the rows below the header. Sums are left out wherever they stand; other summaries
// and lone words only at the end.
absl::Status NoteRows(const DataRequest& request, CsvTable& table) {
  constexpr size_t kMostClosingRows = 8;
  using enum CsvTotals::Kind;
  ASSIGN_OR_RETURN(CsvRows rows, CsvRows::Open(table.path, table.separator));
  CsvTotals totals(table);
  // Both parts of a split must see the same rows, and the first is read before any class is known.
  const auto is_class = [&](const std::string& name) {
    return (request.job.val_split() == 0 || !request.job.classes().empty()) &&
           std::ranges::count(request.classes, name) > 0;
  };
  std::vector<Row> closing;
  bool ends_in_summary = false;  // So that a last row called Max is no person.
  Row last;
  int64_t line_only_named = 0;
  while (rows.Next()) {
    const int64_t line = rows.line_number();
    const std::vector<std::string>& cells = rows.cells();
    if (line < table.first_line) continue;
    if (cells.size() > table.columns.size())
      return BadInput(table.path, " line ", line, ": expected ",
                      Count(std::ssize(table.columns), "cell"), ", found ", cells.size());
    CsvTotals::Kind kind = totals.Judge(cells);
    if (kind != kValues && is_class(*std::ranges::find_if_not(cells, &std::string::empty)))
      kind = kValues;
    if (kind == kOnlyNamedSo && line_only_named == 0) line_only_named = line;
    const bool is_remark = cells.size() == 1 && table.columns.size() > 1 && !IsCsvNumber(cells[0]);
    ends_in_summary = ends_in_summary || kind == kSums || kind == kMeans;
    if (kind == kSums) {
      table.left_out.insert(line);
    } else if ((kind == kMeans || kind == kStatistic || is_remark) &&
               closing.size() < kMostClosingRows) {
      closing.push_back({cells, line});
    } else {
      for (const Row& row : std::exchange(closing, {})) NoteRow(row.cells, row.line, table);
      NoteRow(cells, line, table);
      last.cells = cells;
      last.line = line;
      ends_in_summary = false;
    }
  }
  while (!ends_in_summary && !closing.empty() && closing[0].cells.size() > 1) {
    NoteRow(closing[0].cells, closing[0].line, table);
    last = std::move(closing[0]);
    closing.erase(closing.begin());
  }
  if (totals.LastRowHoldsSums(last.cells)) {
    table.left_out.insert(last.line);
    --table.rows;
  }
  if (!table.left_out.empty())
    table.notes.push_back(absl::StrCat(
        "warning: line ", *table.left_out.begin(), " of ", table.path,
        " is left out, since it seems to hold totals",
        table.left_out.size() > 1
            ? ", with " + Count(std::ssize(table.left_out) - 1, "more line") + " like it"
            : "",
        "; if such a row holds values, give it another name"));
  for (const Row& row : closing) {
    table.left_out.insert(row.line);
    table.notes.push_back(absl::StrCat(
        "warning: line ", row.line, " of ", table.path, " is left out, since it ",
        row.cells.size() == 1 ? "has only " + Quoted(row.cells[0]) : "is named like a summary"));
  }
  if (line_only_named != 0)
    table.notes.push_back(absl::StrCat(
        "warning: line ", line_only_named, " of ", table.path,
        " is named like a total, but its numbers are no sums, so it counts as a row of values"));
  return rows.status();
}

}  // namespace

bool CsvTable::Column::is_called_date() const {
  const std::string lower = absl::AsciiStrToLower(name);
  return absl::StrContains(lower, "date") || absl::StrContains(lower, "datum");
}

absl::StatusOr<CsvTable> CsvTable::Survey(const DataRequest& request) {
  const std::string& path = request.path;
  const proto::Job& job = request.job;
  const bool decimal_comma = job.csv_decimal() == "comma" || job.csv_decimal() == ",";
  if (!decimal_comma && !job.csv_decimal().empty() && job.csv_decimal() != "point" &&
      job.csv_decimal() != ".") {
    return BadInput("--csv_decimal must be point or comma, not ", Quoted(job.csv_decimal()));
  }
  absl::StatusOr<Preview> preview = ChooseSeparator(path, job.csv_separator());
  if (!preview.ok() && job.csv_separator().empty() && !job.csv_decimal().empty())
    preview = PreviewWith(path, decimal_comma ? ';' : ',');
  RETURN_IF_ERROR(preview.status());
  RETURN_IF_ERROR(preview->status);
  CsvTable table = {.path = path, .separator = preview->separator};
  FindHeader(preview->rows, preview->width, request, table);
  if (table.columns.empty()) {
    if (preview->rows.size() <= 2) return table;  // At most a title and a header: an empty shard.
    return BadInput(path, " has no rows of numbers; if it is a workbook, save it as CSV");
  }
  RETURN_IF_ERROR(NoteRows(request, table));
  return table;
}

absl::StatusOr<char> CsvTable::DecimalMark(const std::vector<int>& used,
                                           const proto::Job& job) const {
  if (!job.csv_decimal().empty())
    return job.csv_decimal() == "comma" || job.csv_decimal() == "," ? ',' : '.';
  int64_t point = 0;
  int64_t comma = 0;
  const Column* doubt = nullptr;
  for (const int i : used) {
    point = std::max(point, columns[i].line_with_point);
    comma = std::max(comma, columns[i].line_with_comma);
    if (columns[i].line_in_doubt != 0) doubt = &columns[i];
  }
  if (point != 0 && comma != 0)
    return BadInput(path, " has a decimal point on line ", point, " and a decimal comma on line ",
                    comma);
  if (comma != 0) return ',';
  // Where commas separate the cells, a point is a decimal point.
  if (point != 0 || doubt == nullptr ||
      (separator != ';' && !absl::StrContains(doubt->cell_in_doubt, ',')))
    return '.';
  return BadInput(path, " line ", doubt->line_in_doubt, ": ", Quoted(doubt->cell_in_doubt),
                  " may have a decimal mark or grouped thousands; give --csv_decimal=point or "
                  "--csv_decimal=comma");
}

std::string CsvTable::ColumnName(int column) const {
  return columns[column].name.empty() ? absl::StrCat("column ", column)
                                      : "column " + Quoted(columns[column].name);
}

}  // namespace lockstep
