#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

// These functions turn a checkpoint's safetensors file into the file that torch.save would write.
namespace lockstep::builtin {

// The result holds the same state_dict.
absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output);

// The result holds the state_dict of the optimizer in torch.optim. `job` is empty for a Python
// program. For the built-in trainer it is a JSON object with the checkpoint's "definition", its
// "step", and "total_steps" if that is known. Returns a warning for the user, or "".
absl::StatusOr<std::string> ConvertOptimizerToPt(const std::filesystem::path& safetensors,
                                                 const std::filesystem::path& output,
                                                 const std::string& job);

}  // namespace lockstep::builtin
