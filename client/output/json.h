#pragma once

#include <string>

#include <google/protobuf/message.h>
#include <nlohmann/json_fwd.hpp>

#include "lockstep/v1/event.pb.h"

// The JSON that the CLI prints. It differs from Protobuf's own mapping where that is awkward in a
// script: 64-bit integers are numbers, non-finite numbers are null, zeros are not left out, and
// JOB_STATE_FAILED is "failed".
namespace lockstep::client {

// On one line, and with invalid UTF-8 replaced.
std::string Dump(const nlohmann::ordered_json& json);

// On one line.
std::string ToJson(const google::protobuf::Message& message);

// With the event's kind as "event", and that kind's fields beside it.
std::string EventToJson(const v1::Event& event);

}  // namespace lockstep::client
