#include "common/base/text.h"

#include <utf8_validity.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

#include <absl/log/check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace lockstep {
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

std::string ValidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const size_t length = utf8_range::SpanStructurallyValid(bytes);
    text += length == 0 ? "\uFFFD" : bytes.substr(0, length);
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return text;
}

std::string Printable(std::string_view bytes) {
  const std::string text = ValidUtf8(bytes);
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    // The C1 control characters, U+0080 to U+009F, take two bytes.
    const bool c1_control = byte == 0xC2 && static_cast<uint8_t>(text[i + 1]) < 0xA0;
    if (byte == '\n' || byte == '\r') {
      printable += byte == '\n' ? "\\n" : "\\r";
    } else if (c1_control || byte < 0x20 || byte == 0x7F) {
      absl::StrAppend(
          &printable, "\\x",
          absl::Hex(c1_control ? static_cast<uint8_t>(text[++i]) : byte, absl::kZeroPad2));
    } else {
      printable += text[i];
    }
  }
  return printable;
}

std::string DescribeDifferences(const JobFingerprint& actual, const JobFingerprint& expected) {
  constexpr size_t kShown = 6;
  const auto value_in = [](const JobFingerprint& fingerprint, const std::string& name) {
    const auto found = fingerprint.find(name);
    return found == fingerprint.end() ? "unset" : found->second;
  };
  std::set<std::string> names;
  for (const JobFingerprint* fingerprint : {&actual, &expected}) {
    for (const auto& [name, value] : *fingerprint) names.insert(name);
  }
  std::vector<std::string> differences;
  for (const std::string& name : names) {
    const std::string is = value_in(actual, name);
    const std::string should = value_in(expected, name);
    if (is != should) differences.push_back(absl::StrCat(name, " is ", is, ", not ", should));
  }
  if (const size_t count = differences.size(); count > kShown) {
    differences.resize(kShown);
    differences.push_back(absl::StrCat(count - kShown, " more"));
  }
  return absl::StrJoin(differences, "; ");
}

}  // namespace lockstep
