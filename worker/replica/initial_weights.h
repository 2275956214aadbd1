#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/storage.h"
#include "worker/state/model.h"

// Gives a new job the weights that its `init_from` names.
namespace lockstep::engine {

// A file with a model's state_dict. It has been read, but not yet decoded.
struct WeightsFile {
  std::string path;
  checkpoint::Blob contents;
  // The file is one of torch.save, and not of safetensors.
  bool pickled = false;
};

// `source` is such a file, a folder with a model.safetensors, a checkpoint or a checkpoint folder.
absl::StatusOr<WeightsFile> ReadWeights(const std::string& source,
                                        const checkpoint::Progress& progress);

// Copies the file's tensors into `model`, except for those that a pattern in `skip` matches. Any
// other tensor that only one of the two has, or that does not fit, is an error, and then nothing is
// copied.
absl::Status LoadWeights(const WeightsFile& file, const std::vector<std::string>& skip,
                         Model& model);

}  // namespace lockstep::engine
