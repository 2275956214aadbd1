#include "client/output/report.h"

#include <iostream>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "client/output/json.h"
#include "common/base/text.h"
#include "common/job/event_text.h"

namespace lockstep::client {

void PrintResult(bool as_json, const nlohmann::ordered_json& object, std::string_view line) {
  std::cout << (as_json ? DumpJson(object) : Printable(line)) << '\n';
}

absl::Status PrintJobState(bool as_json, const std::string& job,
                           const v1::GetStatusResponse& status, std::string_view activity) {
  if (status.jobs().empty())
    return absl::InternalError("the coordinator did not describe job " + job);
  const v1::JobState state = status.jobs(0).state();
  std::string line =
      absl::StrCat("job ", job, " is ", state == v1::JOB_STATE_PAUSED ? "paused" : activity);
  if (HasEnded(state)) line = absl::StrCat("job ", job, " has ended as ", StateName(state));
  PrintResult(as_json, {{"job", job}, {"state", StateName(state)}}, line);
  return absl::OkStatus();
}

void PrintWarning(std::string_view text) {
  std::cerr << "lockstep: warning: " << Printable(text) << '\n';
}

}  // namespace lockstep::client
