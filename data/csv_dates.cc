#include "data/csv_dates.h"

#include <array>
#include <bitset>
#include <map>
#include <optional>
#include <tuple>

#include "absl/strings/match.h"
#include "base/text.h"
#include "data/csv_rows.h"
#include "data/csv_time.h"

namespace lockstep {
namespace {

// The columns that together say when a row is, from the coarsest to the finest.
class DateColumns {
 public:
  explicit DateColumns(const CsvTable& table) : table_(table) {
    const auto date = std::ranges::find_if(table.columns, [](const CsvTable::Column& column) {
      const auto reads = [&](bool day_first) {
        return ParseCsvTime(column.first_cell, day_first, column.is_numeric()).has_value();
      };
      return (!column.is_numeric() || column.is_called_date()) && (reads(false) || reads(true));
    });
    if (date != table.columns.end()) {
      columns_.emplace_back(date - table.columns.begin(), "");
      if (!absl::StrContains(date->first_cell, ':')) AddClock();
    } else if (Add("|year|jahr|")) {
      has_only_years_ = !Add("|month|monat|") && !Add("|quarter|quartal|", "Q");
      if (!has_only_years_ && Add("|day|tag|")) AddClock();
    }
  }

  bool empty() const { return columns_.empty(); }
  int first() const { return columns_[0].first; }
  // The table may then have weeks or the like, by which a year rightly repeats.
  bool has_only_years() const { return has_only_years_; }

  std::string TextOf(const CsvRows& rows) const {
    std::string text;
    for (const auto& [column, prefix] : columns_)
      absl::StrAppend(&text, text.empty() ? "" : " ", prefix, rows.CellAt(column));
    return text;
  }

 private:
  // `prefix` goes before a bare number.
  bool Add(std::string_view names, std::string_view prefix = "") {
    const auto found = std::ranges::find_if(table_.columns, [&](const CsvTable::Column& column) {
      return IsAmong(names, column.name) &&
             (!column.is_numeric() || !absl::EqualsIgnoreCase(column.name, "time"));
    });
    if (found == table_.columns.end()) return false;
    columns_.emplace_back(found - table_.columns.begin(), found->is_numeric() ? prefix : "");
    return true;
  }

  void AddClock() {
    if (!Add("|time|zeit|uhrzeit|") && Add("|hour|stunde|")) Add("|minute|");
  }

  const CsvTable& table_;
  std::vector<std::pair<int, std::string_view>> columns_;
  bool has_only_years_ = false;
};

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
  void Add(std::optional<CsvTime> time, const Rows& row) {
    if (!time) ++unread_;
    const std::optional<CsvTime> before = std::exchange(last_, time);
    if (time) weekdays_.set(WeekdayOf(*time));
    if (!time || !before) return;
    const int64_t seconds = (time->local - time->offset) - (before->local - before->offset);
    if (seconds < 0) falls_.Add(row);
    if (seconds == 0 && row.from == row.to) repeats_.Add(row);
    if (seconds <= 0) return;
    // Lengths keep 8 bits, so that there are few of them.
    int shift = 0;
    while ((seconds >> shift) > 255) ++shift;
    const int64_t days = absl::CivilDay(time->local) - absl::CivilDay(before->local);
    steps_[{seconds >> shift << shift, WeekdayOf(*before), days <= kWeek ? days : 0}].Add(row);
  }

  std::pair<int64_t, int64_t> faults() const { return {unread_, falls_.count + Gaps().count}; }
  const Rows& repeats() const { return repeats_; }
  const Rows& falls() const { return falls_; }

  // The steps that are over half as long again as the median. Months differ by less.
  Rows Gaps() const {
    std::map<int64_t, Rows> by_length;
    int64_t above = 0;
    for (const auto& [step, rows] : steps_) {
      by_length[WorkingSeconds(step)].Add(rows);
      above += rows.count;
    }
    int64_t below = 0;
    int64_t median = 0;
    Rows gaps;
    for (const auto& [length, rows] : by_length) {
      if (below < above) median = length;
      if (2 * length > 3 * median) gaps.Add(rows);
      below += rows.count;
      above -= rows.count;
    }
    return gaps;
  }

 private:
  static constexpr int kWeek = 7;
  // Its seconds, the weekday before it, and the midnights in it if they are few.
  using Step = std::tuple<int64_t, int, int64_t>;

  static int WeekdayOf(const CsvTime& time) {
    return static_cast<int>(absl::GetWeekday(time.local));
  }

  // One or two days of the week that never have a row do not count.
  int64_t WorkingSeconds(const Step& step) const {
    auto [seconds, weekday, midnights] = step;
    for (int day = 1; weekdays_.count() >= kWeek - 2 && day < midnights; ++day)
      seconds -= weekdays_[(weekday + day) % kWeek] ? 0 : 24 * 3600;
    return seconds;
  }

  std::optional<CsvTime> last_;
  int64_t unread_ = 0;
  std::bitset<kWeek> weekdays_;
  Rows repeats_;
  Rows falls_;
  std::map<Step, Rows> steps_;
};

}  // namespace

absl::Status WarnOfDates(const CsvTable& table, std::vector<std::string>& notes) {
  const DateColumns columns(table);
  if (columns.empty()) return absl::OkStatus();
  std::array<Steps, 2> readings;
  ASSIGN_OR_RETURN(CsvRows rows, CsvRows::Open(table.path, table.separator));
  Rows row = {.count = 1};
  while (rows.Next()) {
    if (!table.HoldsValues(rows.line_number())) continue;
    row.line = rows.line_number();
    row.from = std::exchange(row.to, columns.TextOf(rows));
    for (const bool day_first : {false, true})
      readings[day_first ? 1 : 0].Add(ParseCsvTime(row.to, day_first, /*is_surely_one=*/true), row);
  }
  const Steps& steps = *std::ranges::min_element(readings, {}, &Steps::faults);
  const auto warn = [&](const Rows& of, std::string_view what, std::string_view advice) {
    if (of.count == 0) return;
    notes.push_back(absl::StrCat("warning: ", table.ColumnName(columns.first()), " of ", table.path,
                                 " ", what, " on line ", of.line,
                                 of.count > 1 ? " and on " + Count(of.count - 1, "more line") : "",
                                 ", but --window ", advice));
  };
  warn(columns.has_only_years() ? Rows() : steps.repeats(), "repeats a date",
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
