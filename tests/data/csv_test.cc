#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "data/dataset.h"
#include "tests/support/fixtures.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using Rows = std::vector<std::vector<float>>;
using std::string_literals::operator""s;

// Each sample's data, followed by its label.
absl::StatusOr<Rows> Read(std::string_view text, std::string_view flags = "") {
  ASSIGN_OR_RETURN(const auto dataset, OpenDataset({.path = WriteTemporary("t.csv", text),
                                                    .training = true,
                                                    .wanted = {{"data"}, {"label"}},
                                                    .job = JobOf(flags)}));
  Rows rows(dataset->size());
  for (int64_t sample = 0; sample < dataset->size(); ++sample) {
    for (int field = 0; field < 2; ++field) {
      std::vector<float> values(NumValues(dataset->fields()[field].shape));
      RETURN_IF_ERROR(dataset->Read(sample, field, Random(), values));
      rows[sample].insert(rows[sample].end(), values.begin(), values.end());
    }
  }
  return rows;
}

std::string NotesOn(std::string_view text, std::string_view flags = "") {
  const auto dataset = Must(OpenDataset({.path = WriteTemporary("t.csv", text),
                                         .training = true,
                                         .wanted = {{"data"}, {"label"}},
                                         .job = JobOf(flags)}));
  return absl::StrJoin(dataset->notes, "\n");
}

// `dates` has bars between the rows.
std::string NotesOnSeries(std::string_view names, std::string_view dates) {
  return NotesOn(
      absl::StrCat(names, ",y\n", absl::StrJoin(absl::StrSplit(dates, '|'), ",0.5\n"), ",0.5\n"),
      "--window=1");
}

TEST(Csv, AFileAsSpreadsheetsSaveItGivesTheSameNumbers) {
  const Rows expected = {{1.5, -2000, 0}, {0.25, 3, 1}};
  for (const std::string& text : {
           "a,b,y\n1.5,-2000,0\n0.25,3,1\n"s,
           "1.5,-2000,0\n0.25,3,1"s,
           "\xEF\xBB\xBF\x61,b,y\r\n1.5,-2000,0\r\n\r\n0.25,3,1\r\n,,\r\n"s,
           "a,b,y\r1.5,-2e3,0\r.25,+3,1\r"s,
           "a;b;y\n1,5;-2000;0\n0,25;3;1\n"s,
           "1,5;-2000;0\n0,25;3;1\n"s,
           "a;b;y\n1,5;-2.000;FALSE\n25 %;3;TRUE\n"s,
           "sep=;\na;b;y\n1.5;-2000;0\n0.25;3;1\n"s,
           "a\tb\ty\n1,5\t-2 000\t0\n0,25\t3\t1\n"s,
           "a b y\n1.5   -2000 0\n 0.25 3 1\n"s,
           "\"a\",\"b, in \"\"mm\"\"\nor so\",\"y\"\n\"1.5\",\"-2,000\",0\n 0.25 , 3 ,1\n"s,
           "a,b,y\n\"1,5\",-2000,0\n\"0,25\",3,1\n"s,
           "Results of 2024,,\nYear,2024,\n,,\na,b,y\n1.5,-2000,0\n0.25,3,1\n"s,
           "A title; with, marks\n\na;b;y;;\n1,5;-2000;0;;\n0,25;3;1;;\n"s,
           "# exported\n,a,b,y\n0,1.5,-2000,0\n1,0.25,3,1\n"s,
           "day,a,b,y\n2024-01-02,1.5,-2000,0\n2024-01-03,0.25,3,1\n"s,
           "day,a,b,y\nMon,1.5,-2000,0\nTue,0.25,3,1\nTotal,1.75,-1997,1\n"s,
           "label,1,2\n0,1.5,-2000\n1,0.25,3\n"s,
           "a,b,kind\n1.5,-2000,cat\n0.25,3,dog\n"s,
       }) {
    EXPECT_EQ(Read(text).value_or(Rows()), expected) << text << Read(text).status();
  }
}

TEST(Csv, ARowOfUnitsBelowTheHeaderIsNotTakenForIt) {
  for (const char* units :
       {",cm,", "-,-,-", ",cm,cm", "EUR,cm,cm", "[EUR],[cm],(kg)", "EUR,cm,kg"}) {
    const std::string text = absl::StrCat("Prices\ny,a,b\n", units, "\n7,1.5,2\n8,3,4\n");
    EXPECT_EQ(Must(Read(text, "--label_column=y")), (Rows{{1.5, 2, 7}, {3, 4, 8}})) << units;
  }
  EXPECT_EQ(Must(Read("y,a\n(EUR),(kg)\n7,2\n", "--label_column=(EUR)")), (Rows{{2, 7}}));
  EXPECT_EQ(Must(Read("out,in,in\ny,a,b\n7,1.5,2\n", "--label_column=y")), (Rows{{1.5, 2, 7}}));
}

TEST(Csv, TwoRowsOfWordsAreToldApartOrWarnedOf) {
  using ::testing::HasSubstr;
  const std::string units = NotesOn("length,width,price\ncm,mm,EUR\n1,2,3\n");
  EXPECT_THAT(units, HasSubstr("the label is column 'price'"));
  EXPECT_THAT(units, ::testing::Not(HasSubstr("warning")));
  EXPECT_THAT(NotesOn("Report,Sales\nx,y\n1,2\n"), HasSubstr("the second is taken for the header"));
  EXPECT_EQ(Must(Read("a,b,y\nfoo,bar,baz\n1,2,3\n", "--feature_columns=b,a")), (Rows{{2, 1, 3}}));
}

TEST(Csv, TheFirstRowOfValuesIsNeverTakenForAHeaderOrATitle) {
  for (const char* row : {"ann,,", "ann,n/a,n/a", "NA,NA,NA", "ann,,\nbob,,"}) {
    EXPECT_THAT(Read(absl::StrCat("name,a,y\n", row, "\ncat,3,4\ndan,5,6\n")),
                IsBadInput("line 2, column 'a': expected a number"));
  }
  EXPECT_THAT(Read("2024-01-01,\n2024-01-02,3,4\n"), IsBadInput("line 1, column 1"));
  EXPECT_THAT(Read("NA,NA\n3,4\n5,6\n"), IsBadInput("line 1, column 0"));
  EXPECT_EQ(Must(Read("7,8,many\n5,6,1\n", "--classes=1,many")), (Rows{{7, 8, 1}, {5, 6, 0}}));
  EXPECT_EQ(Must(Read("2021,2022,2023\n5,6,1\n", "--label_column=2021")), (Rows{{6, 1, 5}}));
  EXPECT_EQ(Must(Read("2021,2022,2023\n2022,2023,2021\n")).size(), 2);
}

TEST(Csv, DatesInAnyFormAreCheckedForOrderAndGaps) {
  // Each has three even steps, and a date after a gap.
  for (const auto& [names, dates, later] : std::vector<std::array<std::string, 3>>{
           {"when", "10/2022|11/2022|12/2022|01/2023", "03/2023"},
           {"when", "2019-Q3|2019-Q4|2020-Q1|2020-Q2", "2020-Q4"},
           {"when", "29-SEP-24|30-SEP-24|01-OCT-24|02-OCT-24", "12-OCT-24"},
           {"when", "1/5/24 11:00AM|1/5/24 12:00PM|1/5/24 1:00PM|1/5/24 2:00PM", "1/5/24 4:00PM"},
           {"when",
            "2024-10-27T02:30:00.5+02:00|2024-10-27T02:45:00.5+02:00|2024-10-27T02:00:00.5+01:00|"
            "2024-10-27T02:15:00.5+01:00",
            "2024-10-27T02:15:00Z"},
           {"date", "45300|45301|45302|45303", "45310"},
           {"year", "2016|2017|2018|2019", "2021"},
           {"year,month", "2019,11|2019,12|2020,1|2020,2", "2020,4"},
           {"quarter,year", "3,2019|4,2019|1,2020|2,2020", "4,2020"},
           {"date,time", "2023-01-31,22:00|2023-01-31,23:00|2023-02-01,00:00|2023-02-01,01:00",
            "2023-02-01,03:00"},
           {"date,hour", "31.1.2023,23|31.1.2023,24|1.2.2023,1|1.2.2023,2", "1.2.2023,4"},
           {"site,when",
            "Junction 1,2024-01-01|Junction 1,2024-01-02|Junction 1,2024-01-03|Junction "
            "1,2024-01-04",
            "Junction 1,2024-01-14"},
           {"when", "2024-01-03|2024-01-04|2024-01-05|2024-01-06|2024-01-08|2024-01-09",
            "2024-01-11"}}) {
    SCOPED_TRACE(dates);
    EXPECT_THAT(NotesOnSeries(names, dates), ::testing::Not(::testing::HasSubstr("but --window")));
    EXPECT_THAT(NotesOnSeries(names, dates + "|" + later), ::testing::HasSubstr("jumps from"));
    EXPECT_THAT(NotesOnSeries(names, later + "|" + dates), ::testing::HasSubstr(" back to "));
  }
}

TEST(Csv, DoubtGetsAMessageAndAFlagSettlesIt) {
  EXPECT_THAT(
      Read("a;y\n1,234;0\n2,500;1\n"),
      IsBadInput(
          "line 2: '1,234' may have a decimal mark or grouped thousands; give --csv_decimal"));
  EXPECT_EQ(Must(Read("a;y\n1,250;0\n", "--csv_decimal=comma")), (Rows{{1.25, 0}}));
  EXPECT_EQ(Must(Read("a;y\n1,250;0\n", "--csv_decimal=point")), (Rows{{1250, 0}}));
  EXPECT_THAT(Read("1,5\n2,5\n"), IsBadInput("two columns, or one with a decimal comma"));
  EXPECT_EQ(Must(Read("1,5\n2,5\n", "--csv_separator=,")), (Rows{{1, 5}, {2, 5}}));
  EXPECT_EQ(Must(Read("1,5\n2,5\n", "--csv_decimal=comma --window=1")), (Rows{{1.5, 2.5}}));
  EXPECT_EQ(Must(Read("value\n1,5\n2\n3,25\n", "--window=2")), (Rows{{1.5, 2, 2, 3.25}}));
  EXPECT_THAT(Read("a;y\n1.5;0\n2,5;1\n"),
              IsBadInput("a decimal point on line 2 and a decimal comma on line 3"));
}

TEST(Csv, BadDataIsReportedWithItsRow) {
  EXPECT_THAT(Read("a,y\n1.5,0\n\nn/a,1\n"),
              IsBadInput("line 4, column 'a': expected a number, found 'n/a'"));
  EXPECT_THAT(Read("a,y\n1.5,0\n#N/A,1\n"), IsBadInput("line 3, column 'a'"));
  EXPECT_THAT(Read("a,y\n1.5,0\n2.5,\n"),
              IsBadInput("line 3, column 'y': expected a number, found nothing"));
  EXPECT_THAT(Read("nan,2,0\n1.5,3,1\n"), IsBadInput("line 1, column 0"));
  EXPECT_THAT(Read("a,y\n1.5,0\n2.5,1\n2.5,1,7\n"),
              IsBadInput("line 4: expected 2 cells, found 3"));
  EXPECT_THAT(Read("a,y\n1.5,0\n\"2.5,1\n"),
              IsBadInput("line 3: a quote is opened and never closed"));
  EXPECT_THAT(Read("a,price\n1.5,0\n", "--label_column=prise"),
              IsBadInput("did you mean 'price'?"));
}

TEST(Csv, WindowsSlideOverASeries) {
  const std::string text = "t,v\n0,10.5\n1,11\n2,12\n3,13\n";
  EXPECT_EQ(Must(Read(text, "--window=2 --feature_columns=v")),
            (Rows{{10.5, 11, 11, 12}, {11, 12, 12, 13}}));
  EXPECT_EQ(Must(Read(text, "--window=3 --window_label=last --label_column=1")),
            (Rows{{0, 10.5, 1, 11, 2, 12, 13}}));
  EXPECT_THAT(Read(text, "--window=4"), IsBadInput("too few for --window=4"));
}

TEST(Csv, LinesMayCrossTheReadersBlocksInAnyEncoding) {
  std::string text = "a,y\r\n";
  for (int i = 0; i < 60'000; ++i) absl::StrAppend(&text, i, ".5,", i % 7, "\r\n");
  std::string wide = "\xFF\xFE";
  for (const char c : text) wide += {c, 0};
  const Rows rows = Must(Read(text));
  ASSERT_EQ(rows.size(), 60'000);
  for (int i = 0; i < 60'000; ++i)
    ASSERT_EQ(rows[i], (std::vector<float>{i + 0.5F, static_cast<float>(i % 7)}));
  EXPECT_TRUE(Must(Read(wide)) == rows);
  EXPECT_THAT(Read(text + "x,1\r\n"), IsBadInput("line 60002,"));
}

}  // namespace
}  // namespace lockstep
