#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

namespace lockstep {

// The device of this trainer's slot. Move the model there before making a Run.
c10::Device device();

// Calls `prepare` in the first of the job's trainers on this node to get here, while the others
// wait. If that one dies or throws, the next takes over. All trainers must make these calls in one
// order.
void once_per_node(const std::function<void()>& prepare);

// Calls `work`, which is no hang however long it takes, unless it exceeds `timeout` seconds. Use it
// within the loop for what keeps the other trainers waiting, such as the leader's upload.
void long_task(const std::string& name, const std::function<void()>& work,
               std::optional<double> timeout = std::nullopt);

// Exits because of something that another attempt would not cure, such as bad input. The job fails
// with `message` as its error, and is not retried. If the job is training already and this
// trainer has yet to join, only its node is set aside.
[[noreturn]] void fail(std::string_view message);

// Thrown for a fault of the same kind that Lockstep itself finds. The coordinator has been told.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace lockstep
