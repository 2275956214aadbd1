#pragma once

#include <cstdint>
#include <string>

#include <nlohmann/json.hpp>

namespace probe {

using Json = nlohmann::json;

// The contents of probe.json.
const Json& Settings();

// Appends to probe-PID.jsonl. Thread-safe.
void Note(const Json& observation);

// Says which step's body this process has last begun.
void SetStep(int64_t step);

// Carries out the faults that are due at this point.
void Reach(const std::string& point, const std::string& file = "");

}  // namespace probe
