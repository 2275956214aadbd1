#pragma once

#include <filesystem>

#include <absl/status/status.h>

namespace lockstep::builtin {

// Writes the tensors of a safetensors file as torch.save writes a state_dict.
absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output);

}  // namespace lockstep::builtin
