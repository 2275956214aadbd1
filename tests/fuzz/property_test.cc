// Runs each fuzz target on repeatable mutations of its seeds. LOCKSTEP_SEED=N gives other
// mutations.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>

#include <absl/strings/numbers.h>
#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"

namespace lockstep::fuzz {
namespace {

// Mutations insert these words, which tend to upset parsers.
constexpr std::array kWords{"-1",    "0",         "99999999999999999999",
                            "1e308", "nan",       "null",
                            "[",     "]",         "{",
                            "}",     ",",         ": ",
                            "\n",    "\"",        "\\n",
                            "../",   "\xff",      "&a ",
                            "*a",    "2147483648"};

std::string Mutate(std::string bytes, std::mt19937_64& random) {
  const auto below = [&](size_t count) { return random() % count; };
  for (size_t changes = 1 + below(3); changes > 0 && !bytes.empty(); --changes) {
    const size_t at = below(bytes.size());
    switch (below(5)) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes[at] = static_cast<char>('0' + below(10));
        break;
      case 2:
        bytes.erase(at, below(2) == 0 ? 1 : below(bytes.size()));
        break;
      case 3:
        bytes.insert(at, bytes.substr(below(bytes.size()), below(20)));
        break;
      default:
        bytes.replace(at, below(3), kWords.at(below(kWords.size())));
    }
  }
  return bytes;
}

using Property = testing::TestWithParam<const char*>;

TEST_P(Property, Holds_ForChangedInputs) {
  const Target& target = Targets().at(GetParam());
  for (const std::string& seed : target.seeds) ASSERT_TRUE(target.run(seed)) << seed;
  uint64_t seed = 0;
  if (const char* chosen = std::getenv("LOCKSTEP_SEED")) {
    ASSERT_TRUE(absl::SimpleAtoi(chosen, &seed));
  }
  std::mt19937_64 random(seed);
  const int inputs = GetParam() == std::string_view("rpc") ? 400 : 5000;
  int accepted = 0;
  for (int i = 0; i < inputs; ++i)
    accepted += target.run(Mutate(target.seeds[i % target.seeds.size()], random)) ? 1 : 0;
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, inputs);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Property, testing::Values("job_file", "data", "checkpoint", "rpc"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lockstep::fuzz
