#include "common/job/fingerprint.h"

#include <set>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace lockstep {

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
