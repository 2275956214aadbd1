#include "worker/snapshots/shelf.h"

#include <fcntl.h>

#include <algorithm>

#include <absl/strings/str_cat.h>

namespace lockstep::snapshots {
namespace {

// Parts whose names begin with the same word have about the same size.
std::string SortOf(const std::string& name) { return name.substr(0, name.find('-')); }

}  // namespace

bool Shelf::Entry::IsWhole(const v1::Shard& shard) const {
  return std::ranges::all_of(shard.parts(),
                             [&](const std::string& name) { return parts.contains(name); });
}

bool Shelf::Claim(int64_t snapshot, const std::string& name) {
  const absl::MutexLock lock(mutex_);
  return snapshots_[snapshot].claimed.insert(name).second;
}

void Shelf::AddPart(int64_t snapshot, const std::string& name, Part part) {
  const absl::MutexLock lock(mutex_);
  snapshots_[snapshot].parts.try_emplace(name, std::make_shared<const Part>(std::move(part)));
}

void Shelf::AddShard(const v1::Shard& shard) {
  const absl::MutexLock lock(mutex_);
  snapshots_[shard.snapshot().id()].shards[shard.rank()] = shard;
}

void Shelf::Drop(int64_t snapshot) {
  const absl::MutexLock lock(mutex_);
  const auto dropped = snapshots_.extract(snapshot);
  if (dropped.empty()) return;
  spares_.clear();
  if (snapshots_.empty()) return;
  for (const auto& [name, part] : dropped.mapped().parts) {
    // A part that is still being sent or stored must stay as it is. A file that is opened anew
    // stands at its beginning.
    if (part.use_count() == 1)
      spares_.emplace(SortOf(name), Descriptor(open(part->path().c_str(), O_RDWR | O_CLOEXEC)));
  }
}

Descriptor Shelf::TakeSpare(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  auto spare = spares_.extract(SortOf(name));
  if (!spare.empty()) return std::move(spare.mapped());
  // The parts are not what they were, and spares that nobody takes would add to the memory.
  spares_.clear();
  return {};
}

absl::StatusOr<Bundle> Shelf::Get(const v1::Shards& shards) const {
  const absl::MutexLock lock(mutex_);
  const auto entry = snapshots_.find(shards.snapshot().id());
  Bundle bundle;
  for (const int rank : shards.ranks()) {
    if (entry == snapshots_.end() || !entry->second.shards.contains(rank) ||
        !entry->second.IsWhole(entry->second.shards.at(rank))) {
      return absl::NotFoundError(absl::StrCat("the shard of rank ", rank, " is not in memory"));
    }
    const v1::Shard& shard = bundle.shards.emplace_back(entry->second.shards.at(rank));
    for (const std::string& name : shard.parts()) bundle.parts[name] = entry->second.parts.at(name);
  }
  return bundle;
}

std::vector<std::string> Shelf::PartNames(int64_t snapshot) const {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> names;
  if (const auto entry = snapshots_.find(snapshot); entry != snapshots_.end()) {
    for (const auto& [name, part] : entry->second.parts) names.push_back(name);
  }
  return names;
}

std::vector<v1::Shards> Shelf::List() const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::Shards> list;
  for (const auto& [id, entry] : snapshots_) {
    v1::Shards& whole = list.emplace_back();
    whole.mutable_snapshot()->set_id(id);
    for (const auto& [rank, shard] : entry.shards) {
      if (!entry.IsWhole(shard)) continue;
      if (whole.ranks().empty()) *whole.mutable_snapshot() = shard.snapshot();
      whole.add_ranks(rank);
    }
  }
  return list;
}

}  // namespace lockstep::snapshots
