// A quick, seeded stand-in for libFuzzer that runs with the other tests.

#include <random>

#include "tests/fuzz/targets.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

std::string Mutated(std::string bytes, std::mt19937& random) {
  const std::array<std::string, 8> insertions = {
      "\xFF\xFF\xFF\x7F", std::string(4, 0), "99999999999", "-1", "\n", "\"", ",", "0"};
  for (size_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const std::string& insertion = insertions[random() % insertions.size()];
    switch (random() % 6) {
      case 0:
        bytes.resize(at);
        break;
      case 1:
        bytes.erase(at, 1 + random() % 8);
        break;
      case 2:
        bytes.insert(at, insertion);
        break;
      case 3:
        bytes.replace(at, insertion.size(), insertion);
        break;
      default:
        bytes[at] = static_cast<char>(bytes[at] ^ (1 << (random() % 8)));
    }
  }
  return bytes;
}

class MutationTest : public ::testing::TestWithParam<FuzzTarget> {};

TEST_P(MutationTest, TakesItsSeedsAndSurvivesTheirMutations) {
  const FuzzTarget& target = GetParam();
  for (const std::string& seed : target.seeds) ASSERT_TRUE(target.run(seed));
  std::mt19937 random(4);
  int refused = 0;
  for (int i = 0; i < 600; ++i)
    refused += target.run(Mutated(target.seeds[i % target.seeds.size()], random)) ? 0 : 1;
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Targets, MutationTest, ::testing::ValuesIn(AllFuzzTargets()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace lockstep
