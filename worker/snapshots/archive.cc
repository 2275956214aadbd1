#include "worker/snapshots/archive.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>

#include <absl/algorithm/container.h>
#include <absl/strings/numbers.h>
#include <google/protobuf/util/json_util.h>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/net/protocol.h"

namespace lockstep::snapshots {
namespace {

using checkpoint::Storage;
using checkpoint::StorageOf;
using checkpoint::Within;

constexpr int kFormat = 1;
constexpr char kManifestFile[] = "manifest.json";

std::string PartFile(const std::string& folder, const std::string& name) {
  return Within(folder, name + ".safetensors");
}

const Manifest::File* FindFile(const Manifest& manifest, const std::string& name) {
  const auto found = std::ranges::find(manifest.files(), name, &Manifest::File::name);
  return found == manifest.files().end() ? nullptr : &*found;
}

// Returns NotFound for a manifest that is absent or was never finished.
absl::StatusOr<Manifest> ReadManifest(const Storage& storage, const std::string& folder) {
  const std::string file = Within(folder, kManifestFile);
  ASSIGN_OR_RETURN(const checkpoint::Blob text, storage.Read(file));
  Manifest manifest;
  if (!google::protobuf::util::JsonStringToMessage(text.bytes, &manifest,
                                                   {.ignore_unknown_fields = true})
           .ok()) {
    return absl::NotFoundError(file + " is damaged");
  }
  if (manifest.format() <= kFormat) return manifest;
  return absl::FailedPreconditionError(absl::StrCat(file, " has format ", manifest.format(),
                                                    ", which needs a later release of Lockstep"));
}

absl::Status WriteFolder(const Storage& storage, const std::string& folder, const Bundle& bundle,
                         const std::map<std::string, Manifest>& others) {
  Manifest manifest;
  manifest.set_format(kFormat);
  manifest.mutable_shards()->Assign(bundle.shards.begin(), bundle.shards.end());
  for (const auto& [name, part] : bundle.parts) {
    const auto has_it = [&](const auto& other) { return FindFile(other.second, name) != nullptr; };
    if (std::ranges::any_of(others, has_it)) continue;
    ASSIGN_OR_RETURN(const MappedFile contents, part->Map());
    RETURN_IF_ERROR(storage.Write(PartFile(folder, name), std::array{contents.bytes()}));
    Manifest::File& file = *manifest.add_files();
    file.set_name(name);
    file.set_hash(Hasher().Add(contents.bytes()).Hex());
  }
  std::string text;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(
      manifest, &text, {.add_whitespace = true, .preserve_proto_field_names = true}));
  return storage.Write(Within(folder, kManifestFile), std::array{std::string_view(text)});
}

absl::StatusOr<Part> ReadPart(const Storage& storage, const std::map<std::string, Manifest>& all,
                              const std::string& name) {
  for (const auto& [folder, manifest] : all) {
    const Manifest::File* listed = FindFile(manifest, name);
    if (listed == nullptr || !IsPartName(name)) continue;
    const std::string file = PartFile(folder, name);
    ASSIGN_OR_RETURN(const checkpoint::Blob contents, storage.Read(file));
    if (Hasher().Add(contents.bytes).Hex() != listed->hash())
      return absl::DataLossError(file + " is damaged");
    ASSIGN_OR_RETURN(Part part, Part::Create(contents.bytes.size(), {}));
    RETURN_IF_ERROR(part.Append(contents.bytes));
    return part;
  }
  return absl::NotFoundError("one of its parts is missing");
}

}  // namespace

std::string Archive::FolderOf(int64_t snapshot) const {
  return Within(folder_, absl::StrCat(snapshot));
}

absl::StatusOr<Archive::Manifests> Archive::ReadManifests(const Storage& storage,
                                                          int64_t snapshot) const {
  Manifests manifests;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, storage.Folders(FolderOf(snapshot)));
  for (const std::string& name : names) {
    const std::string folder = Within(FolderOf(snapshot), name);
    absl::StatusOr<Manifest> manifest = ReadManifest(storage, folder);
    if (absl::IsNotFound(manifest.status())) continue;
    ASSIGN_OR_RETURN(manifests[folder], std::move(manifest));
  }
  return manifests;
}

absl::StatusOr<std::vector<v1::Shards>> Archive::List() const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(folder_));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, storage->Folders(folder_));
  std::vector<v1::Shards> list;
  for (const std::string& name : names) {
    int64_t id = 0;
    if (!absl::SimpleAtoi(name, &id) || name != absl::StrCat(id)) continue;
    ASSIGN_OR_RETURN(const Manifests manifests, ReadManifests(*storage, id));
    std::map<int, v1::Snapshot> ranks;
    for (const auto& [folder, manifest] : manifests) {
      for (const v1::Shard& shard : manifest.shards()) {
        if (shard.snapshot().id() == id) ranks[shard.rank()] = shard.snapshot();
      }
    }
    v1::Shards& shards = list.emplace_back();
    if (!ranks.empty()) *shards.mutable_snapshot() = ranks.begin()->second;
    shards.mutable_snapshot()->set_id(id);
    for (const auto& [rank, snapshot] : ranks) shards.add_ranks(rank);
  }
  return list;
}

absl::Status Archive::Write(const Bundle& bundle) const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(folder_));
  const v1::Shard& lowest = bundle.shards.front();
  const int64_t id = lowest.snapshot().id();
  const std::string folder =
      Within(FolderOf(id), absl::StrCat("rank", lowest.rank(), "-", RandomToken()));
  ASSIGN_OR_RETURN(const Manifests others, ReadManifests(*storage, id));
  absl::Status status = WriteFolder(*storage, folder, bundle, others);
  if (!status.ok()) storage->RemoveFolder(folder).IgnoreError();
  return status;
}

absl::Status Archive::Read(const v1::Shards& shards, Shelf& shelf) const {
  const int64_t id = shards.snapshot().id();
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(folder_));
  ASSIGN_OR_RETURN(const Manifests manifests, ReadManifests(*storage, id));
  for (const auto& [folder, manifest] : manifests) {
    for (const v1::Shard& shard : manifest.shards()) {
      if (!absl::c_linear_search(shards.ranks(), shard.rank())) continue;
      for (const std::string& name : shard.parts()) {
        if (absl::c_linear_search(shelf.PartNames(id), name)) continue;
        ASSIGN_OR_RETURN(Part part, ReadPart(*storage, manifests, name));
        shelf.AddPart(id, name, std::move(part));
      }
      shelf.AddShard(shard);
    }
  }
  return shelf.Get(shards).ok() ? absl::OkStatus()
                                : absl::NotFoundError(FolderOf(id) + " lacks a rank");
}

absl::Status Archive::Erase(int64_t snapshot) const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(folder_));
  RETURN_IF_ERROR(storage->RemoveFolder(FolderOf(snapshot)));
  // This removes the series' folder only if it is empty.
  if (!IsS3(folder_)) rmdir(folder_.c_str());
  return absl::OkStatus();
}

}  // namespace lockstep::snapshots
