#include "client/job/spelling.h"

#include <algorithm>
#include <vector>

#include <absl/log/check.h>

namespace lockstep::client {
namespace {

// Counts the insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
// Abseil has this function too, but only in its internal API.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

}  // namespace

std::string Nearest(std::string_view word, std::span<const std::string> candidates) {
  CHECK(!candidates.empty());
  return *std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return EditDistance(word.substr(0, 100), candidate);
  });
}

}  // namespace lockstep::client
