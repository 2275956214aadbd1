#include "common/base/text.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace lockstep {
namespace {

// Insertions, deletions, replacements and swaps of neighbours each count one.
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

// The length of the UTF-8 sequence at the start of `bytes`, or 0 if there is none.
size_t SequenceLength(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (bytes.size() < length) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<uint8_t>(bytes[i]);
    if ((next & 0xC0U) != 0x80) return 0;
    code = code << 6U | (next & 0x3FU);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  return overlong || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? 0 : length;
}

}  // namespace

std::string Nearest(std::string_view word, std::span<const std::string> candidates) {
  return *std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return EditDistance(word.substr(0, 100), candidate);
  });
}

std::string ValidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const size_t length = SequenceLength(bytes);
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
    const bool second_set = byte == 0xC2 && static_cast<uint8_t>(text[i + 1]) < 0xA0;
    if (byte == '\n' || byte == '\r') {
      printable += byte == '\n' ? "\\n" : "\\r";
    } else if (second_set || byte < 0x20 || byte == 0x7F) {
      absl::StrAppend(
          &printable, "\\x",
          absl::Hex(second_set ? static_cast<uint8_t>(text[++i]) : byte, absl::kZeroPad2));
    } else {
      printable += text[i];
    }
  }
  return printable;
}

std::string DescribeDifferences(const JobFingerprint& actual, const JobFingerprint& expected) {
  constexpr size_t kShown = 6;
  const auto value_in = [](const JobFingerprint& facts, const std::string& name) {
    const auto found = facts.find(name);
    return found == facts.end() ? "unset" : found->second;
  };
  std::set<std::string> names;
  for (const JobFingerprint* facts : {&actual, &expected}) {
    for (const auto& [name, value] : *facts) names.insert(name);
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
