#include "checkpoint/store.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include <absl/log/log.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace lockstep::checkpoint {
namespace {

constexpr char kMarkFile[] = "COMMITTED";

}  // namespace

std::optional<FolderName> FolderName::Parse(std::string_view name) {
  std::vector<std::string_view> words = absl::StrSplit(name, absl::MaxSplits('-', 2));
  FolderName parsed;
  if (words.size() != 3 || !absl::ConsumePrefix(&words.front(), "run") ||
      !absl::ConsumePrefix(&words[1], "step") || !absl::SimpleAtoi(words[0], &parsed.run) ||
      !absl::SimpleAtoi(words[1], &parsed.step)) {
    return std::nullopt;
  }
  parsed.lease = words[2];
  if (parsed.ToString() != ValidUtf8(name) || !IsInnerPath(name) || absl::StrContains(name, '/'))
    return std::nullopt;
  return parsed;
}

std::string FolderName::ToString() const {
  return absl::StrFormat("run%d-step%08d-%s", run, step, lease);
}

absl::StatusOr<bool> IsMarked(const std::string& path) {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(path));
  return storage->Exists(Within(path, kMarkFile));
}

absl::Status Store::Prepare() const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  return storage->Prepare(dir_);
}

absl::Status Store::Write(const FolderName& name, Manifest& manifest, const Parts& parts,
                          const Extras& extras) const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  const absl::Status status =
      WriteFolder(*storage, PathOf(name), manifest, parts, extras, progress_);
  VLOG(1) << "writing the checkpoint " << Printable(absl::StrCat(PathOf(name), ": ", status));
  // A partial checkpoint is removed, since on a full disk the next attempt needs the room.
  if (!status.ok() && !absl::IsUnavailable(status))
    storage->RemoveFolder(PathOf(name)).IgnoreError();
  return status;
}

absl::Status Store::Mark(const std::string& folder) const {
  const std::optional<FolderName> name = FolderName::Parse(folder);
  if (!name) return BadInput("'", Printable(folder), "' is not the name of a checkpoint");
  const std::string path = PathOf(*name);
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  ASSIGN_OR_RETURN(const bool marked, IsMarked(path));
  if (marked) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool whole, storage->Exists(Within(path, kManifestFile)));
  if (!whole)
    return absl::NotFoundError(absl::StrCat("cannot commit ", path, ", which is not there"));
  const absl::Status status = storage->Write(Within(path, kMarkFile), {});
  VLOG(1) << "marking the checkpoint " << Printable(absl::StrCat(path, ": ", status));
  return status;
}

absl::Status Store::Prune(std::string_view lease) const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, Folders());
  for (const FolderName& name : names) {
    if (name.lease != lease) continue;
    // The mark goes first, so that a half-removed checkpoint is never taken for a damaged one.
    RETURN_IF_ERROR(storage->Remove(Within(PathOf(name), kMarkFile)));
    RETURN_IF_ERROR(storage->RemoveFolder(PathOf(name)));
    VLOG(1) << "pruned the checkpoint " << Printable(PathOf(name));
  }
  return absl::OkStatus();
}

absl::Status Store::Sweep(const FolderName& marked) const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, Folders());
  for (const FolderName& name : names) {
    if (name.run != marked.run || name.step >= marked.step) continue;
    progress_(0);
    ASSIGN_OR_RETURN(const bool is_marked, IsMarked(PathOf(name)));
    if (is_marked) continue;
    RETURN_IF_ERROR(storage->RemoveFolder(PathOf(name)));
    VLOG(1) << "removed the abandoned checkpoint " << Printable(PathOf(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<FolderName>> Store::Folders() const {
  ASSIGN_OR_RETURN(const Storage* storage, StorageOf(dir_));
  ASSIGN_OR_RETURN(const std::vector<std::string> folders, storage->Folders(dir_));
  std::vector<FolderName> names;
  for (const std::string& folder : folders) {
    if (auto name = FolderName::Parse(folder)) names.push_back(*std::move(name));
  }
  return names;
}

absl::StatusOr<std::vector<Store::Entry>> Store::List() const {
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, Folders());
  std::vector<Entry> entries;
  for (const FolderName& name : names) {
    progress_(0);
    ASSIGN_OR_RETURN(const bool marked, IsMarked(PathOf(name)));
    if (!marked) continue;
    const Entry& entry = entries.emplace_back(Entry{name, ReadManifest(PathOf(name))});
    const absl::Status& read = entry.manifest.status();
    if (absl::IsUnavailable(read) || absl::IsUnauthenticated(read)) return read;
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    const bool readable = entry.manifest.ok();
    return std::tuple(entry.name.run, entry.name.step, readable ? entry.manifest->epoch : 0,
                      readable && entry.manifest->closed, entry.name.lease);
  });
  return entries;
}

absl::StatusOr<Store::Newest> Store::ReadNewest(int64_t run) const {
  return ReadNewest([&](const FolderName& name) { return name.run == run; });
}

absl::StatusOr<Store::Newest> Store::ReadNewest(
    absl::FunctionRef<bool(const FolderName&)> wanted) const {
  ASSIGN_OR_RETURN(std::vector<Entry> entries, List());
  std::erase_if(entries, [&](const Entry& entry) { return !wanted(entry.name); });
  if (entries.empty()) return absl::NotFoundError(dir_ + " holds no checkpoint");
  std::vector<std::string> warnings;
  for (; !entries.empty(); entries.pop_back()) {
    const std::string folder = PathOf(entries.back().name);
    absl::StatusOr<Checkpoint> checkpoint = Read(folder, progress_);
    VLOG(1) << "reading the checkpoint "
            << Printable(absl::StrCat(folder, ": ", checkpoint.status()));
    if (checkpoint.ok()) {
      std::erase_if(entries, [](const Entry& entry) { return !entry.manifest.ok(); });
      return Newest{*std::move(checkpoint), std::move(entries), std::move(warnings)};
    }
    if (!IsDamage(checkpoint.status())) {
      return WithContext(checkpoint.status(), "cannot read the checkpoint " + folder);
    }
    warnings.push_back(
        absl::StrCat("the checkpoint ", folder, " is damaged: ", checkpoint.status().message()));
  }
  return absl::DataLossError(absl::StrCat(warnings.front(), ", and no older one is whole"));
}

}  // namespace lockstep::checkpoint
