#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/os/files.h"

namespace lockstep::checkpoint {
namespace {

constexpr char kPartSuffix[] = ".safetensors";
constexpr char kExtrasPrefix[] = "files/";

// Hashing reports progress, since a file that is larger than the memory is read from its disk
// again.
std::string HashOfFile(std::string_view bytes, const Progress& progress) {
  constexpr size_t kChunk = 32U << 20U;
  Hasher hasher;
  for (size_t offset = 0; offset < bytes.size(); offset += kChunk) {
    progress(std::min(kChunk, bytes.size()));
    hasher.Add(bytes.substr(offset, kChunk));
  }
  return hasher.Hex();
}

}  // namespace

absl::Status WriteFolder(const Storage& storage, const std::string& folder, Manifest& manifest,
                         const Parts& parts, const Extras& extras, const Progress& progress) {
  const auto write = [&](const std::string& file, std::span<const std::string_view> pieces) {
    Hasher hasher;
    uint64_t size = 0;
    for (const std::string_view piece : pieces) {
      hasher.Add(piece);
      size += piece.size();
    }
    manifest.files[file] = {size, hasher.Hex()};
    return storage.Write(Within(folder, file), pieces, progress);
  };
  for (const auto& [part, tensors] : parts) {
    const std::string header = EncodeHeader(tensors);
    std::vector<std::string_view> pieces{header};
    for (const TensorView& tensor : tensors) pieces.push_back(tensor.bytes);
    RETURN_IF_ERROR(write(FileOf(part), pieces));
  }
  for (const auto& [name, bytes] : extras) RETURN_IF_ERROR(write(kExtrasPrefix + name, {{bytes}}));
  return storage.Write(Within(folder, kManifestFile), {{EncodeManifest(manifest)}}, progress);
}

absl::StatusOr<Manifest> ReadManifest(const std::string& path) {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(path));
  ASSIGN_OR_RETURN(const Blob text, storage->Read(Within(path, kManifestFile)));
  return DecodeManifest(text.bytes);
}

std::string FileOf(const std::string& part) { return part + kPartSuffix; }

std::string WeightsHash(const Manifest& manifest) {
  const auto model = manifest.files.find(kModelFile);
  return model == manifest.files.end() ? "" : model->second.xxh128;
}

absl::StatusOr<Checkpoint> Read(const std::string& path, const Progress& progress) {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(path));
  Checkpoint checkpoint{.path = path};
  ASSIGN_OR_RETURN(checkpoint.manifest, ReadManifest(path));
  for (const auto& [name, expected] : checkpoint.manifest.files) {
    std::string_view key = name;
    const bool extra = absl::ConsumePrefix(&key, kExtrasPrefix);
    if (extra ? !IsInnerPath(key)
              : absl::StrContains(name, '/') || !IsInnerPath(name) ||
                    !absl::ConsumeSuffix(&key, kPartSuffix)) {
      return absl::DataLossError(absl::StrCat("the manifest lists the foreign file ", name));
    }
    ASSIGN_OR_RETURN(Blob file, storage->Read(Within(path, name), progress));
    const std::string_view bytes = file.bytes;
    if (bytes.size() != expected.size) {
      return absl::DataLossError(
          absl::StrCat(name, " has ", bytes.size(), " bytes instead of ", expected.size));
    }
    if (HashOfFile(bytes, progress) != expected.xxh128) {
      return absl::DataLossError(absl::StrCat(name, " fails its checksum"));
    }
    if (extra) {
      checkpoint.extras.emplace(key, bytes);
    } else {
      ASSIGN_OR_RETURN(checkpoint.parts[std::string(key)], DecodeFile(bytes));
    }
    checkpoint.files.emplace(name, std::move(file));
  }
  if (!checkpoint.parts.contains(kModelPart)) return absl::DataLossError("it holds no model");
  return checkpoint;
}

bool IsDamage(const absl::Status& error) {
  return absl::IsDataLoss(error) || absl::IsNotFound(error) || absl::IsInvalidArgument(error);
}

}  // namespace lockstep::checkpoint
