#include "worker/replica/initial_weights.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <set>

#include <ATen/ops/from_blob.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "checkpoint/store.h"
#include "common/base/status.h"
#include "common/job/fingerprint.h"
#include "worker/state/tensors.h"
#include "worker/torch_types.h"

namespace lockstep::engine {
namespace {

absl::StatusOr<WeightsFile> ReadWeightsFile(const std::string& path, bool pickled,
                                            const checkpoint::Progress& progress) {
  ASSIGN_OR_RETURN(const checkpoint::Storage* storage, checkpoint::StorageOf(path));
  ASSIGN_OR_RETURN(checkpoint::Blob contents, storage->Read(path, progress));
  return WeightsFile{.path = path, .contents = std::move(contents), .pickled = pickled};
}

absl::StatusOr<WeightsFile> ReadModelOfCheckpoint(const std::string& path,
                                                  const checkpoint::Progress& progress) {
  const absl::StatusOr<checkpoint::Checkpoint> read = checkpoint::Read(path, progress);
  RETURN_IF_ERROR(WithContext(read.status(), path));
  return WeightsFile{.path = path, .contents = read->files.at(checkpoint::kModelFile)};
}

absl::StatusOr<WeightsFile> ReadWeightsInFolder(const std::string& folder,
                                                const checkpoint::Progress& progress) {
  ASSIGN_OR_RETURN(const bool is_checkpoint, checkpoint::IsMarked(folder));
  if (is_checkpoint) return ReadModelOfCheckpoint(folder, progress);
  const checkpoint::Store store(folder, progress);
  ASSIGN_OR_RETURN(const auto entries, store.List());
  if (!entries.empty()) return ReadModelOfCheckpoint(store.PathOf(entries.back().name), progress);

  ASSIGN_OR_RETURN(const checkpoint::Storage* storage, checkpoint::StorageOf(folder));
  const std::string model = checkpoint::Within(folder, checkpoint::kModelFile);
  ASSIGN_OR_RETURN(const bool has_model, storage->Exists(model));
  // A checkpoint that was never committed has a model too.
  const bool is_uncommitted =
      checkpoint::FolderName::Parse(std::filesystem::path(folder).filename().string()).has_value();
  if (has_model && !is_uncommitted) return ReadWeightsFile(model, /*pickled=*/false, progress);
  return absl::NotFoundError(folder + " holds no checkpoint, and no exported " +
                             checkpoint::kModelFile);
}

// Returns tensors over the file's bytes, or copies of those that are not aligned in it.
absl::StatusOr<StateDict> ViewSafetensors(std::string_view file) {
  ASSIGN_OR_RETURN(const auto views, checkpoint::DecodeFile(file));
  StateDict tensors;
  for (const checkpoint::TensorView& view : views) {
    const c10::ScalarType type = TypeNamed(view.dtype);
    if (reinterpret_cast<uintptr_t>(view.bytes.data()) % c10::elementSize(type) != 0) {
      return DecodeTensors(file);
    }
    tensors[view.name] = at::from_blob(const_cast<char*>(view.bytes.data()), view.shape, type);
  }
  return tensors;
}

// Removes from the names what torch.compile and DDP add to them.
absl::StatusOr<StateDict> WithoutWrappers(const StateDict& offered, const StateDict& own) {
  std::vector<std::pair<std::string, at::Tensor>> plain;
  for (const auto& [name, tensor] : offered) {
    const auto is_kept = [](std::string_view part) { return part != "_orig_mod"; };
    plain.emplace_back(absl::StrJoin(absl::StrSplit(name, '.', is_kept), "."), tensor);
  }
  constexpr std::string_view kDdpPrefix = "module.";
  const auto is_wrapped = [&](const auto& named) { return named.first.starts_with(kDdpPrefix); };
  const auto is_own = [&](const auto& named) { return own.contains(named.first); };
  const bool from_ddp =
      std::ranges::all_of(plain, is_wrapped) && std::ranges::none_of(plain, is_own);
  StateDict renamed;
  for (const auto& [name, tensor] : plain) {
    if (!renamed.emplace(name.substr(from_ddp ? kDdpPrefix.size() : 0), tensor).second) {
      return BadInput("it has ", name, " both with and without _orig_mod");
    }
  }
  return renamed;
}

// A pattern stands for a tensor, or for a module with all that is in it.
bool MatchesTensor(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

// Returns the names in `offered` and `own` that the patterns match.
absl::StatusOr<std::set<std::string>> FindSkipped(const std::vector<std::string>& patterns,
                                                  const StateDict& offered, const StateDict& own) {
  std::set<std::string> skipped;
  for (const std::string& pattern : patterns) {
    bool has_matched = false;
    for (const StateDict* tensors : {&offered, &own}) {
      for (const std::string& name : std::views::keys(*tensors)) {
        if (!MatchesTensor(pattern, name)) continue;
        skipped.insert(name);
        has_matched = true;
      }
    }
    if (!has_matched) {
      return BadInput("init_skip has '", pattern,
                      "', but neither the model nor the file has such a module or tensor");
    }
  }
  if (std::ranges::all_of(own, [&](const auto& named) { return skipped.contains(named.first); })) {
    return BadInput("init_skip leaves nothing to load");
  }
  return skipped;
}

// Returns whether the two are one tensor under two names.
bool IsSameTensor(const at::Tensor& one, const at::Tensor& other) {
  return one.numel() > 0 && one.const_data_ptr() == other.const_data_ptr() &&
         TensorSpec(one) == TensorSpec(other) && one.strides() == other.strides();
}

// Returns whether writing all of `whole` writes all of `part`.
bool Covers(const at::Tensor& whole, const at::Tensor& part) {
  return IsSameTensor(whole, part) ||
         (part.is_alias_of(whole) && whole.is_non_overlapping_and_dense() &&
          whole.nbytes() == whole.storage().nbytes());
}

// A number may change its width, but not its kind.
bool FitsInto(const at::Tensor& value, const at::Tensor& target) {
  return value.sizes() == target.sizes() &&
         value.is_floating_point() == target.is_floating_point() &&
         value.is_complex() == target.is_complex();
}

absl::Status CheckSameModel(const StateDict& offered, const StateDict& own,
                            const std::set<std::string>& skipped) {
  JobFingerprint here;
  JobFingerprint there;
  for (const auto& [name, tensor] : offered) {
    const auto target = own.find(name);
    if (target != own.end() && FitsInto(tensor, target->second)) continue;
    here[name] = target == own.end() ? "absent" : TensorSpec(target->second).ToString();
    there[name] = TensorSpec(tensor).ToString();
  }
  for (const auto& [name, tensor] : own) {
    if (offered.contains(name)) continue;
    // A safetensors file has a tied tensor under only one of its names.
    const auto tied = std::ranges::find_if(own, [&](const auto& other) {
      return offered.contains(other.first) && Covers(other.second, tensor);
    });
    if (skipped.contains(name) && tied != own.end()) {
      return BadInput("init_skip leaves out ", name, ", but the model ties that to ", tied->first,
                      "; leave out both, or neither");
    }
    // PyTorch too takes older files, in which BatchNorm has no such counter.
    if (skipped.contains(name) || tied != own.end() || name.ends_with(".num_batches_tracked"))
      continue;
    here[name] = TensorSpec(tensor).ToString();
    there[name] = "absent";
  }
  if (here.empty()) return absl::OkStatus();
  return BadInput("it holds another model (here ", DescribeDifferences(here, there),
                  "); to leave out a part such as a new head, name it in --init-skip or the job "
                  "key init_skip");
}

// Of two different values for one tensor, the later would win unnoticed.
absl::Status CheckTies(const StateDict& offered, const StateDict& own) {
  std::map<const void*, std::string> first_names;
  for (const auto& [name, value] : offered) {
    const std::string& first =
        first_names.emplace(own.at(name).const_data_ptr(), name).first->second;
    if (first != name && IsSameTensor(own.at(first), own.at(name)) &&
        !SameBits(offered.at(first).to(value.scalar_type()), value)) {
      return BadInput("its ", first, " and ", name,
                      " differ, but the model ties them; untie them, or remove one from the file");
    }
  }
  return absl::OkStatus();
}

absl::Status LoadMatching(const WeightsFile& file, const std::vector<std::string>& skip,
                          Model& model) {
  const std::string_view bytes = file.contents.bytes;
  ASSIGN_OR_RETURN(const StateDict decoded,
                   file.pickled ? model.Unpickle(bytes) : ViewSafetensors(bytes));
  StateDict own = model.state_dict();
  ASSIGN_OR_RETURN(StateDict offered, WithoutWrappers(decoded, own));
  ASSIGN_OR_RETURN(const std::set<std::string> skipped, FindSkipped(skip, offered, own));
  // A module's extra state is not among its weights.
  std::erase_if(offered, [&](const auto& named) {
    return skipped.contains(named.first) || named.first.ends_with("_extra_state");
  });
  RETURN_IF_ERROR(CheckSameModel(offered, own, skipped));
  RETURN_IF_ERROR(CheckTies(offered, own));
  for (const auto& [name, value] : offered) own[name] = value.to(own[name].scalar_type());
  model.load_state_dict(own);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WeightsFile> ReadWeights(const std::string& source,
                                        const checkpoint::Progress& progress) {
  std::error_code ignored;
  const std::filesystem::file_status local = std::filesystem::status(source, ignored);
  if (std::filesystem::is_directory(local)) return ReadWeightsInFolder(source, progress);
  const std::string ending =
      absl::AsciiStrToLower(std::filesystem::path(source).extension().string());
  const bool pickled = ending == ".pt" || ending == ".pth" || ending == ".bin" || ending == ".ckpt";
  if (pickled || ending == ".safetensors") return ReadWeightsFile(source, pickled, progress);
  if (std::filesystem::exists(local)) {
    return BadInput("cannot tell the format of ", source,
                    "; give a .safetensors file, or a .pt, .pth, .bin or .ckpt file of torch.save");
  }
  return ReadWeightsInFolder(source, progress);
}

absl::Status LoadWeights(const WeightsFile& file, const std::vector<std::string>& skip,
                         Model& model) {
  return WithContext(LoadMatching(file, skip, model), file.path);
}

}  // namespace lockstep::engine
