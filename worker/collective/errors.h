#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <c10/util/Exception.h>

#include "common/base/text.h"

// Converts between Lockstep's statuses and the exceptions of libtorch and the backends.
namespace lockstep::collective {

// Returns an exception's message as one line, without the stack trace that libtorch appends.
inline std::string Summary(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string_view text =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  return ValidUtf8(text.substr(0, text.find('\n')));
}

// Throws an error status, since a backend reports failure by throwing.
inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename Value>
Value OrThrow(absl::StatusOr<Value> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace lockstep::collective
