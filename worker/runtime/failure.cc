#include "worker/runtime/failure.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "common/base/text.h"
#include "lockstep/process.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

thread_local bool reports_failures = true;

}  // namespace

void FailJob(const std::string& message) {
  if (reports_failures) ReportFailure({.message = ValidUtf8(message), .permanent = true});
  throw Error(message);
}

Undo SuppressFailureReports() {
  return [before = std::exchange(reports_failures, false)] { reports_failures = before; };
}

void ExitAtOnce(int status) {
  (void)std::fflush(stdout);
  std::_Exit(status);
}

}  // namespace lockstep::engine
