#pragma once

#include <exception>
#include <string>
#include <string_view>

#include <c10/util/Exception.h>

#include "common/text.h"

namespace lockstep::collective {

// An exception's message as one line, without the stack trace that libtorch appends.
inline std::string Summary(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string_view text =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  return ValidUtf8(text.substr(0, text.find('\n')));
}

}  // namespace lockstep::collective
