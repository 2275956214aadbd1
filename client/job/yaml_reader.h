#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/status.h>
#include <google/protobuf/message.h>

// The parser of job files. yaml-cpp does the syntax, and this maps its nodes to a message's fields.
// Converting to JSON for Protobuf's own parser would lose the line numbers that errors give.
namespace lockstep::client {

// Fills a Protobuf message from YAML, with the message's fields as the schema. It is strict: an
// unknown key, a repeated key or a value of the wrong type is an error that names its line. It is
// not thread-safe.
class YamlReader {
 public:
  // A document may be this large, even with its aliases written out.
  static constexpr size_t kMaxBytes = 1U << 20U;

  // `message` must outlive the reader. `source` names the file in errors.
  YamlReader(google::protobuf::Message& message, std::string source)
      : message_(message), origins_{{"", std::move(source)}} {}

  absl::Status ReadDocument(const std::string& text);
  // Replaces one key, given as "a.b=value". A string is taken as it is, and anything else as YAML.
  absl::Status Override(const std::string& assignment);

  // Returns where the dotted `key`, or else the nearest key above it, got its value, as in
  // "job.yaml:7".
  std::string Origin(std::string_view key) const;

 private:
  class Visitor;

  google::protobuf::Message& message_;
  std::map<std::string, std::string, std::less<>> origins_;
};

}  // namespace lockstep::client
