#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

namespace lockstep {

// Returns the device of this trainer's slot. Move the model there before making a Run.
c10::Device device();

// Calls `prepare` in the first of the job's trainers on this node to get here, while the others
// wait. If that trainer dies or throws, the next one takes over. All trainers must make these calls
// in the same order.
void once_per_node(const std::function<void()>& prepare);

// Calls `work`, and does not count it as a hang unless it takes more than `timeout` seconds. Use
// this within the loop for work that keeps the other trainers waiting, such as the leader's upload.
void long_task(const std::string& name, const std::function<void()>& work,
               std::optional<double> timeout = std::nullopt);

// Exits because of something that another attempt would not cure, such as bad input. The job fails
// with `message` as its error, and is not retried. If the job is training already and this trainer
// has yet to join, the job goes on without this trainer's node.
[[noreturn]] void fail(std::string_view message);

// Lockstep throws this when it finds such a fault itself. The coordinator has been told already.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace lockstep
