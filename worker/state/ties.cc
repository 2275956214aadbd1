#include "worker/state/ties.h"

#include <algorithm>
#include <map>

namespace lockstep::engine {

checkpoint::Ties FindTies(const std::vector<std::string>& names, const StateDict& tensors) {
  std::map<const void*, std::vector<std::string>> by_storage;
  for (const std::string& name : names) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || !found->second.has_storage() || found->second.numel() == 0)
      continue;
    by_storage[found->second.storage().data()].push_back(name);
  }
  const auto fills_storage = [&](const std::string& name) {
    const at::Tensor& tensor = tensors.at(name);
    return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
  };
  checkpoint::Ties ties;
  for (const auto& [storage, sharers] : by_storage) {
    const auto whole = std::ranges::find_if(sharers, fills_storage);
    for (const std::string& name : sharers) {
      const at::Tensor& tensor = tensors.at(name);
      const auto is_equal = [&](const std::string& other_name) {
        const at::Tensor& other = tensors.at(other_name);
        return other.const_data_ptr() == tensor.const_data_ptr() &&
               other.dtype() == tensor.dtype() && other.sizes() == tensor.sizes() &&
               other.strides() == tensor.strides();
      };
      const std::string& kept =
          whole != sharers.end() ? *whole : *std::ranges::find_if(sharers, is_equal);
      if (kept != name) ties[name] = kept;
    }
  }
  return ties;
}

}  // namespace lockstep::engine
