#pragma once

#include <filesystem>
#include <span>

#include <absl/status/status.h>
#include <nlohmann/json_fwd.hpp>

#include "checkpoint/safetensors.h"

namespace lockstep::builtin {

// Writes the file that torch.save would write for a tree of Python values. `tree` is in the format
// of python/lockstep/_state/serialization.py, and refers to `tensors` by name. In addition,
// ["float", TEXT] stands for a number that JSON lacks. A malformed tree may throw.
absl::Status WritePtFile(const nlohmann::json& tree,
                         std::span<const checkpoint::TensorView> tensors,
                         const std::filesystem::path& output);

}  // namespace lockstep::builtin
