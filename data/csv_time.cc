#include "data/csv_time.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 12> kMonths = {
    "january", "february", "march",     "april",   "may",      "june",
    "july",    "august",   "september", "october", "november", "december"};
constexpr std::array<std::string_view, 11> kFillers = {
    "monday", "tuesday", "wednesday", "thursday", "friday", "saturday",
    "sunday", "utc",     "gmt",       "t",        "z"};

// The place of the name that `word` is, or begins with three letters or more; or the list's size.
template <size_t kCount>
size_t PlaceOf(std::string_view word, const std::array<std::string_view, kCount>& names) {
  return std::ranges::find_if(names,
                              [&](std::string_view name) {
                                return name == word || (word.size() >= 3 && name.starts_with(word));
                              }) -
         names.begin();
}

// The words and numbers of a date, by what they stand for.
class Parts {
 public:
  // False if the text has anything that no date has.
  bool Read(std::string_view text) {
    for (size_t at = 0, end = 0; at < text.size(); at = end) {
      const bool is_number = absl::ascii_isdigit(text[at]);
      const auto belongs = is_number ? absl::ascii_isdigit : absl::ascii_isalpha;
      while (end < text.size() && belongs(text[end])) ++end;
      const std::string_view run = text.substr(at, end - at);
      if (run.empty()) {
        if (!absl::StrContains("-/.,:+ ", text[end++])) return false;
      } else if (is_number ? !TakeNumber(run, at > 0 ? text[at - 1] : ' ',
                                         text.substr(end).starts_with(':'))
                           : !TakeWord(absl::AsciiStrToLower(run))) {
        return false;
      }
    }
    return !date_.empty();
  }

  std::optional<CsvTime> Time(bool day_first, bool is_surely_one) {
    if (!Order(day_first, is_surely_one)) return std::nullopt;
    date_.insert(date_.end(), clock_.begin(), clock_.end());
    date_.resize(6);
    if (half_day_ >= 0) date_[3] = date_[3] % 12 + 12 * half_day_;
    const absl::CivilDay day(date_[0], date_[1], date_[2]);
    // A day that does not exist has been carried over into another month.
    if (day.year() != date_[0] || day.month() != date_[1] || day.year() > 9999 || date_[3] > 24)
      return std::nullopt;
    return CsvTime{absl::CivilSecond(date_[0], date_[1], date_[2], date_[3], date_[4], date_[5]),
                   offset_};
  }

 private:
  bool TakeWord(const std::string& word) {
    if (const size_t month = PlaceOf(word, kMonths); month < kMonths.size()) {
      month_ = static_cast<int>(month) + 1;
    } else if (word == "am" || word == "pm") {
      half_day_ = word == "pm" ? 1 : 0;
    } else {
      return word == "q" || PlaceOf(word, kFillers) < kFillers.size();
    }
    return true;
  }

  bool TakeNumber(std::string_view digits, char before, bool has_colon_after) {
    if (!clock_.empty() && before == '.') return true;  // A fraction of a second.
    int number = 0;
    if (!absl::SimpleAtoi(digits, &number)) return false;
    if (absl::ascii_tolower(before) == 'q') {
      month_ = 3 * std::min(number, 5) - 2;
    } else if (offset_sign_ != 0) {
      offset_ += offset_sign_ * 60 * (number % 100);
      offset_sign_ = 0;
    } else if (!clock_.empty() && (before == '+' || before == '-')) {
      offset_sign_ = before == '+' ? 1 : -1;
      const int minutes = digits.size() > 2 ? number / 100 % 100 * 60 + number % 100 : number * 60;
      offset_ = offset_sign_ * 60 * minutes;
    } else if (has_colon_after || !clock_.empty()) {
      clock_.push_back(number);
    } else {
      date_.push_back(number);
    }
    return true;
  }

  // Brings the date's numbers to year, month, day, and any that follow.
  bool Order(bool day_first, bool is_surely_one) {
    const int first = date_[0];
    const auto is_year = [](int number) { return number >= 1000 && number <= 9999; };
    if (first > 9999 && is_surely_one && month_ == 0) {
      const absl::CivilDay day =
          first < 100'000 ? absl::CivilDay(1899, 12, 30 + first)
                          : absl::CivilDay(first / 10'000, first / 100 % 100, first % 100);
      date_[0] = static_cast<int>(day.year());
      date_.insert(date_.begin() + 1, {day.month(), day.day()});
      return true;
    }
    if (date_.size() == 1 && month_ == 0 && is_surely_one && is_year(first)) month_ = 1;
    if (month_ > 0 && date_.size() == 1) date_.insert(date_.begin(), 1);
    if (month_ > 0) date_.insert(date_.begin() + 1, month_);
    if (date_.size() == 2 && is_year(date_[1])) std::swap(date_[0], date_[1]);
    if (date_.size() == 2 && is_year(date_[0])) date_.push_back(1);
    if (date_.size() < 3) return false;
    if (is_year(date_[0])) return true;
    if (!day_first && month_ == 0) std::swap(date_[0], date_[1]);
    std::swap(date_[0], date_[2]);
    if (date_[0] < 100) date_[0] += date_[0] < 69 ? 2000 : 1900;
    return true;
  }

  std::vector<int> date_;
  std::vector<int> clock_;
  int month_ = 0;      // If a name or a quarter gives it.
  int half_day_ = -1;  // 1 for PM.
  int offset_ = 0;
  int offset_sign_ = 0;  // While the offset's minutes may follow.
};

}  // namespace

std::optional<CsvTime> ParseCsvTime(std::string_view text, bool day_first, bool is_surely_one) {
  constexpr size_t kLongest = 64;
  Parts parts;
  if (text.size() > kLongest || !parts.Read(text)) return std::nullopt;
  return parts.Time(day_first, is_surely_one);
}

}  // namespace lockstep
