#pragma once

#include <filesystem>

#include <absl/status/status.h>

namespace lockstep::builtin {

// Converts a safetensors file into the file that torch.save would write for the same state_dict.
absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output);

}  // namespace lockstep::builtin
