#include "checkpoint/manifest.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/hash.h"
#include "common/job/fingerprint.h"

namespace lockstep::checkpoint {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Provenance, start_time, save_time, total_steps, env_hash,
                                   init_from)

namespace {

// The compact form with sorted keys is hashed, so reformatting a manifest does not damage it.
std::string Checksum(const nlohmann::json& json) { return Hasher().Add(json.dump()).Hex(); }

void EncodeChanges(const Manifest& manifest, nlohmann::json& json) {
  if (const v1::Origin& origin = manifest.origin; origin.ByteSizeLong() > 0) {
    json["format_version"] = kFormatVersion;
    json["origin"] = {{"step", origin.step()},
                      {"epoch", origin.epoch()},
                      {"samples", origin.samples()},
                      {"epoch_step", origin.epoch_step()}};
  }
  for (const v1::Change& change : manifest.changes) {
    json["changes"].push_back({{"step", change.step()},
                               {"name", change.name()},
                               {"before", change.before()},
                               {"after", change.after()}});
  }
}

void DecodeChanges(const nlohmann::json& json, Manifest& manifest) {
  if (const auto origin = json.find("origin"); origin != json.end()) {
    manifest.origin.set_step(origin->at("step"));
    manifest.origin.set_epoch(origin->at("epoch"));
    manifest.origin.set_samples(origin->at("samples"));
    manifest.origin.set_epoch_step(origin->at("epoch_step"));
  }
  for (const nlohmann::json& change : json.value("changes", nlohmann::json::array())) {
    const auto text = [&](const char* key) { return change.at(key).get<std::string>(); };
    *manifest.changes.Add() =
        MakeChange(change.at("step"), text("name"), text("before"), text("after"));
  }
}

}  // namespace

std::string EncodeManifest(const Manifest& manifest) {
  nlohmann::json json = {{"format_version", 1},
                         {"epoch", manifest.epoch},
                         {"step", manifest.step},
                         {"closed", manifest.closed},
                         {"definition", manifest.definition},
                         {"tags", manifest.tags},
                         {"files", nlohmann::json::object()}};
  for (const auto& [name, file] : manifest.files) {
    json["files"][name] = {{"size", file.size}, {"xxh128", file.xxh128}};
  }
  if (!manifest.ties.empty()) json["ties"] = manifest.ties;
  if (manifest.provenance) json["provenance"] = *manifest.provenance;
  EncodeChanges(manifest, json);
  json["xxh128"] = Checksum(json);
  return json.dump(2) + "\n";
}

absl::StatusOr<Manifest> DecodeManifest(std::string_view text) {
  try {
    auto json = nlohmann::json::parse(text);
    if (const int version = json.at("format_version"); version > kFormatVersion) {
      return absl::UnimplementedError(absl::StrCat("it has format version ", version,
                                                   ", but this Lockstep reads up to ",
                                                   kFormatVersion, "; upgrade Lockstep"));
    }
    const std::string checksum = json.at("xxh128");
    json.erase("xxh128");
    if (checksum != Checksum(json)) return absl::DataLossError("manifest.json fails its checksum");
    Manifest manifest{.epoch = json.at("epoch"),
                      .step = json.at("step"),
                      .closed = json.at("closed"),
                      .definition = json.at("definition").get<JobFingerprint>(),
                      .tags = json.value("tags", std::set<std::string>()),
                      .ties = json.value("ties", Ties())};
    if (json.contains("provenance")) manifest.provenance = json.at("provenance").get<Provenance>();
    DecodeChanges(json, manifest);
    for (const auto& [name, file] : json.at("files").items()) {
      manifest.files[name] = {.size = file.at("size"), .xxh128 = file.at("xxh128")};
    }
    return manifest;
  } catch (const nlohmann::json::exception&) {
    return absl::DataLossError("manifest.json is not a whole manifest");
  }
}

}  // namespace lockstep::checkpoint
