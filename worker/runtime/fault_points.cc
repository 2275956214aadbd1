#include "worker/runtime/fault_points.h"

#include <atomic>

namespace lockstep {
namespace {

constinit std::atomic<void (*)(std::string_view)> fault_handler = nullptr;

}  // namespace

void ReachFaultPoint(std::string_view name) {
  if (const auto handler = fault_handler.load()) handler(name);
}

void SetFaultHandler(void (*handler)(std::string_view name)) { fault_handler = handler; }

}  // namespace lockstep
