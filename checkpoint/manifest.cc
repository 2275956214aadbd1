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

}  // namespace

std::string EncodeManifest(const Manifest& manifest) {
  nlohmann::json json = {{"format_version", kFormatVersion},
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
    for (const auto& [name, file] : json.at("files").items()) {
      manifest.files[name] = {.size = file.at("size"), .xxh128 = file.at("xxh128")};
    }
    return manifest;
  } catch (const nlohmann::json::exception&) {
    return absl::DataLossError("manifest.json is not a whole manifest");
  }
}

}  // namespace lockstep::checkpoint
