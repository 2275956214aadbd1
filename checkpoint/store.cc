#include "checkpoint/store.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <tuple>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/hash.h"
#include "common/status.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr char kManifestFile[] = "manifest.json";
constexpr char kMarkFile[] = "COMMITTED";
constexpr char kPartSuffix[] = ".safetensors";
constexpr char kExtrasPrefix[] = "files/";

absl::StatusOr<Manifest::File> WritePart(const fs::path& path,
                                         std::span<const TensorView> tensors) {
  Hasher hasher;
  uint64_t size = 0;
  RETURN_IF_ERROR(WriteFile(path, [&](ByteSink sink) {
    const auto write = [&](std::string_view bytes) {
      hasher.Add(bytes);
      size += bytes.size();
      return sink(bytes);
    };
    RETURN_IF_ERROR(write(EncodeHeader(tensors)));
    for (const TensorView& tensor : tensors) RETURN_IF_ERROR(write(tensor.bytes));
    return absl::OkStatus();
  }));
  return Manifest::File{size, hasher.Hex()};
}

absl::Status WriteFolder(const fs::path& folder, Manifest& manifest, const Parts& parts,
                         const Extras& extras) {
  RETURN_IF_ERROR(CreateFolders(folder));
  for (const auto& [part, tensors] : parts) {
    const std::string file = part + kPartSuffix;
    ASSIGN_OR_RETURN(manifest.files[file], WritePart(folder / file, tensors));
  }
  for (const auto& [name, bytes] : extras) {
    const std::string file = kExtrasPrefix + name;
    const fs::path path = folder / file;
    RETURN_IF_ERROR(CreateFolders(path.parent_path()));
    RETURN_IF_ERROR(WriteFile(path, bytes));
    RETURN_IF_ERROR(SyncFolder(path.parent_path()));
    manifest.files[file] = {bytes.size(), Hasher().Add(bytes).Hex()};
  }
  RETURN_IF_ERROR(WriteFile(folder / kManifestFile, EncodeManifest(manifest)));
  return SyncFolder(folder);
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / kManifestFile));
  return DecodeManifest(text);
}

}  // namespace

std::string WeightsHash(const Manifest& manifest) {
  const auto model = manifest.files.find(kModelFile);
  return model == manifest.files.end() ? "" : model->second.xxh128;
}

std::optional<FolderName> FolderName::Parse(std::string_view name) {
  std::vector<std::string_view> words = absl::StrSplit(name, absl::MaxSplits('-', 2));
  FolderName parsed;
  if (words.size() != 3 || !absl::ConsumePrefix(&words.front(), "run") ||
      !absl::ConsumePrefix(&words[1], "step") || !absl::SimpleAtoi(words[0], &parsed.run) ||
      !absl::SimpleAtoi(words[1], &parsed.step)) {
    return std::nullopt;
  }
  parsed.lease = words[2];
  if (parsed.ToString() != ValidUtf8(name)) return std::nullopt;
  return parsed;
}

std::string FolderName::ToString() const {
  return absl::StrFormat("run%d-step%08d-%s", run, step, lease);
}

absl::StatusOr<Checkpoint> Read(const fs::path& path) {
  Checkpoint checkpoint{.path = path};
  ASSIGN_OR_RETURN(checkpoint.manifest, ReadManifest(path));
  for (const auto& [name, expected] : checkpoint.manifest.files) {
    std::string_view key = name;
    const bool extra = absl::ConsumePrefix(&key, kExtrasPrefix);
    if (extra ? !IsInnerPath(key)
              : absl::StrContains(name, '/') || !absl::ConsumeSuffix(&key, kPartSuffix)) {
      return absl::DataLossError(absl::StrCat("the manifest lists the foreign file ", name));
    }
    ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path / name));
    const std::string_view bytes = file.bytes();
    if (bytes.size() != expected.size) {
      return absl::DataLossError(
          absl::StrCat(name, " has ", bytes.size(), " bytes instead of ", expected.size));
    }
    if (Hasher().Add(bytes).Hex() != expected.xxh128) {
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

bool IsMarked(const fs::path& path) { return access((path / kMarkFile).c_str(), F_OK) == 0; }

absl::Status Store::Write(const FolderName& name, Manifest& manifest, const Parts& parts,
                          const Extras& extras) const {
  const fs::path folder = dir_ / name.ToString();
  const absl::Status status = WriteFolder(folder, manifest, parts, extras);
  if (!status.ok()) {
    std::error_code ignored;
    fs::remove_all(folder, ignored);  // On a full disk, the next attempt needs the room.
  }
  return status;
}

absl::Status Store::Mark(const std::string& folder) const {
  if (IsMarked(dir_ / folder)) return absl::OkStatus();
  RETURN_IF_ERROR(WriteFile(dir_ / folder / kMarkFile, ""));
  return SyncFolder(dir_ / folder);
}

absl::Status Store::Prune(std::string_view lease) const {
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, Folders());
  for (const FolderName& name : names) {
    if (name.lease != lease) continue;
    // The mark goes first, so that a half-removed checkpoint is never taken for a damaged one.
    const fs::path folder = dir_ / name.ToString();
    if (unlink((folder / kMarkFile).c_str()) != 0 && errno != ENOENT) {
      return FileError("remove", folder);
    }
    std::error_code error;
    fs::remove_all(folder, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + folder.string());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<FolderName>> Store::Folders() const {
  std::vector<FolderName> names;
  std::error_code error;
  for (fs::directory_iterator entry(dir_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (auto name = FolderName::Parse(entry->path().filename().string())) {
      names.push_back(*std::move(name));
    }
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return absl::ErrnoToStatus(error.value(), "cannot list " + dir_.string());
  }
  return names;
}

absl::StatusOr<std::vector<Store::Entry>> Store::List() const {
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, Folders());
  std::vector<Entry> entries;
  for (const FolderName& name : names) {
    const fs::path folder = dir_ / name.ToString();
    if (IsMarked(folder)) entries.push_back({name, ReadManifest(folder)});
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    const bool readable = entry.manifest.ok();
    return std::tuple(entry.name.run, entry.name.step, readable ? entry.manifest->epoch : 0,
                      readable && entry.manifest->closed, entry.name.lease);
  });
  return entries;
}

absl::StatusOr<Store::Newest> Store::ReadNewest(int64_t run) const {
  ASSIGN_OR_RETURN(std::vector<Entry> entries, List());
  std::erase_if(entries, [&](const Entry& entry) { return entry.name.run != run; });
  if (entries.empty()) return absl::NotFoundError(dir_.string() + " holds no checkpoint");
  std::vector<std::string> warnings;
  for (; !entries.empty(); entries.pop_back()) {
    const fs::path folder = dir_ / entries.back().name.ToString();
    absl::StatusOr<Checkpoint> checkpoint = Read(folder);
    if (checkpoint.ok()) {
      std::erase_if(entries, [](const Entry& entry) { return !entry.manifest.ok(); });
      return Newest{*std::move(checkpoint), std::move(entries), std::move(warnings)};
    }
    if (absl::IsUnimplemented(checkpoint.status())) {
      return WithContext(checkpoint.status(), "cannot read the checkpoint " + folder.string());
    }
    warnings.push_back(absl::StrCat("the checkpoint ", folder.string(),
                                    " is damaged: ", checkpoint.status().message()));
  }
  return absl::DataLossError(absl::StrCat(warnings.front(), ", and no older one is whole"));
}

}  // namespace lockstep::checkpoint
