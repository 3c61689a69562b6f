#include "data/csv_dates.h"

#include <array>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/civil_time.h"
#include "base/text.h"
#include "data/csv_rows.h"

namespace lockstep {
namespace {

using Time = absl::CivilSecond;

constexpr int64_t kDay = int64_t{24} * 3600;
constexpr std::string_view kMonths = "janfebmaraprmayjunjulaugsepoctnovdec";

// Of 2026-01-31, 1/31/26, 31.01.2026, 31-Jan-2026, Jan 31, 2026 or 2026-01, perhaps with a time.
std::optional<Time> TimeOfText(std::string_view cell, bool day_first) {
  std::vector<int> numbers;
  size_t first_digits = 0;
  int named_month = 0;
  int half_day = -1;
  for (const std::string_view part :
       absl::StrSplit(cell, absl::ByAnyChar("-/.,:+ TZ"), absl::SkipEmpty())) {
    const std::string word = absl::AsciiStrToLower(part.substr(0, 3));
    if (int number = 0; absl::SimpleAtoi(part, &number)) {
      if (numbers.empty()) first_digits = part.size();
      numbers.push_back(number);
    } else if (word == "am" || word == "pm") {
      half_day = word == "pm" ? 1 : 0;
    } else if (const size_t at = kMonths.find(word);
               word.size() == 3 && at != std::string_view::npos && at % 3 == 0) {
      named_month = static_cast<int>(at / 3) + 1;
    }
  }
  if (named_month > 0 && numbers.size() == 1) numbers.insert(numbers.begin(), 1);
  if (named_month > 0 && !numbers.empty()) numbers.insert(numbers.begin() + 1, named_month);
  if (numbers.size() == 2 && first_digits == 4) numbers.push_back(1);
  if (numbers.size() < 3) return std::nullopt;
  if (numbers[0] < 1000) {
    if (!day_first && named_month == 0) std::swap(numbers[0], numbers[1]);
    std::swap(numbers[0], numbers[2]);
    if (numbers[0] < 100) numbers[0] += numbers[0] < 69 ? 2000 : 1900;
  }
  numbers.resize(6);
  if (half_day >= 0) numbers[3] = numbers[3] % 12 + 12 * half_day;
  const Time time(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]);
  // One that does not exist has been carried over into another month.
  return time.year() == numbers[0] && time.month() == numbers[1] && time.year() <= 9999
             ? std::optional(time)
             : std::nullopt;
}

std::optional<Time> TimeOf(const CsvTable::Column& column, std::string_view cell, bool day_first) {
  if (!column.is_numeric()) return TimeOfText(cell, day_first);
  int number = 0;
  if (!column.is_called_date() || !absl::SimpleAtoi(cell, &number)) return std::nullopt;
  if (column.may_be_joined_dates) return Time(number / 10'000, number / 100 % 100, number % 100);
  return column.may_be_days ? std::optional(Time(1899, 12, 30 + number)) : std::nullopt;
}

// The rows that have something in common, and the first of them.
struct Rows {
  void Add(const Rows& more) {
    if (count == 0 || (more.count > 0 && more.line < line)) {
      line = more.line;
      from = more.from;
      to = more.to;
    }
    count += more.count;
  }

  int64_t count = 0;
  int64_t line = 0;
  std::string from;
  std::string to;
};

// The steps from each date to the next, in one way of reading days and months.
class Steps {
 public:
  void Add(std::optional<Time> time, const Rows& row) {
    if (!time) ++unread_;
    const std::optional<Time> before = std::exchange(last_, time);
    if (time && absl::GetWeekday(*time) >= absl::Weekday::saturday) has_weekends_ = true;
    if (!time || !before) return;
    if (*time <= *before) {
      if (*time < *before || row.from == row.to) (*time < *before ? falls_ : repeats_).Add(row);
      return;
    }
    Count(*time - *before, row, lengths_);
    Count(WorkingSeconds(*time) - WorkingSeconds(*before), row, working_lengths_);
  }

  std::pair<int64_t, int64_t> faults() const { return {unread_, falls_.count + Gaps().count}; }
  const Rows& repeats() const { return repeats_; }
  const Rows& falls() const { return falls_; }

  // The steps that are over half as long again as the median. Months differ by less.
  Rows Gaps() const {
    const Lengths& lengths = has_weekends_ ? lengths_ : working_lengths_;
    int64_t above = 0;
    for (const auto& [length, rows] : lengths) above += rows.count;
    int64_t below = 0;
    int64_t median = 0;
    Rows gaps;
    for (const auto& [length, rows] : lengths) {
      if (below < above) median = length;
      if (2 * length > 3 * median) gaps.Add(rows);
      below += rows.count;
      above -= rows.count;
    }
    return gaps;
  }

 private:
  using Lengths = std::map<int64_t, Rows>;  // By seconds.

  static int64_t WorkingSeconds(Time time) {
    const int64_t since_a_monday = time - Time(1, 1, 1);
    return since_a_monday - since_a_monday / (7 * kDay) * 2 * kDay;
  }

  // Lengths keep 8 bits, so that there are few of them.
  static void Count(int64_t seconds, const Rows& row, Lengths& lengths) {
    int shift = 0;
    while ((seconds >> shift) > 255) ++shift;
    lengths[seconds >> shift << shift].Add(row);
  }

  std::optional<Time> last_;
  int64_t unread_ = 0;
  bool has_weekends_ = false;
  Rows repeats_;
  Rows falls_;
  Lengths lengths_;
  Lengths working_lengths_;
};

}  // namespace

absl::Status WarnOfDates(const CsvTable& table, std::vector<std::string>& notes) {
  const auto column = std::ranges::find_if(table.columns, [](const CsvTable::Column& each) {
    return TimeOf(each, each.first_cell, false) || TimeOf(each, each.first_cell, true);
  });
  if (column == table.columns.end()) return absl::OkStatus();
  const auto index = static_cast<int>(column - table.columns.begin());
  std::array<Steps, 2> readings;
  ASSIGN_OR_RETURN(CsvRows rows, CsvRows::Open(table.path, table.separator));
  Rows row = {.count = 1};
  while (rows.Next()) {
    if (!table.HoldsValues(rows.line_number())) continue;
    row.line = rows.line_number();
    row.from = std::exchange(row.to, std::string(rows.CellAt(index)));
    for (const bool day_first : {false, true})
      readings[day_first ? 1 : 0].Add(TimeOf(*column, row.to, day_first), row);
  }
  const Steps& steps = *std::ranges::min_element(readings, {}, &Steps::faults);
  const auto warn = [&](const Rows& of, std::string_view what, std::string_view advice) {
    if (of.count == 0) return;
    notes.push_back(absl::StrCat("warning: ", table.ColumnName(index), " of ", table.path, " ",
                                 what, " on line ", of.line,
                                 of.count > 1 ? " and on " + Count(of.count - 1, "more line") : "",
                                 ", but --window ", advice));
  };
  warn(steps.repeats(), "repeats a date",
       "takes all rows for one series; give each series a column of its own");
  const Rows& falls = steps.falls();
  warn(falls, absl::StrCat("runs from ", falls.from, " back to ", falls.to),
       "predicts each next row; sort the rows with the oldest first");
  const Rows gaps = falls.count > 0 ? Rows() : steps.Gaps();
  warn(gaps, absl::StrCat("jumps from ", gaps.from, " to ", gaps.to),
       "takes each row for one step; add the missing rows if the model is to know of them");
  return rows.status();
}

}  // namespace lockstep
