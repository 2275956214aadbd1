#include "client/job/yaml_reader.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include "client/job/spelling.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace lockstep::client {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

// Quotes `text` so that an error stays on one short line, whatever the file holds.
std::string Quote(std::string_view text) {
  constexpr size_t kShown = 60;
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(ValidUtf8(text.substr(0, kShown))),
                      text.size() > kShown ? "...'" : "'");
}

std::string JoinKey(std::string_view parent, std::string_view name) {
  return parent.empty() ? std::string(name) : absl::StrCat(parent, ".", name);
}

void ListKeys(const pb::Descriptor& type, std::string_view parent, bool nested,
              std::vector<std::string>& keys) {
  for (int i = 0; i < type.field_count(); ++i) {
    const Field& field = *type.field(i);
    const std::string key = keys.emplace_back(JoinKey(parent, field.name()));
    if (nested && field.message_type() != nullptr && !field.is_map()) {
      ListKeys(*field.message_type(), key, nested, keys);
    }
  }
}

// Returns the key that `name` under `parent` was probably meant to be: one of that name at another
// level, or else the sibling that is spelt most like it.
std::string SuggestKey(const pb::Descriptor& root, const pb::Descriptor& type,
                       std::string_view parent, const std::string& name) {
  std::vector<std::string> keys;
  ListKeys(root, "", /*nested=*/true, keys);
  for (const std::string& key : keys) {
    if (key == name || key.ends_with("." + name)) return key;
  }
  keys.clear();
  ListKeys(type, "", /*nested=*/false, keys);
  return JoinKey(parent, Nearest(name, keys));
}

std::optional<double> ParseReal(const std::string& text) {
  double value = 0;
  if (!absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &value)) return std::nullopt;
  return value;
}

// Parses a whole number, which may also be written as 600_000 or 6e5.
std::optional<int64_t> ParseWhole(const std::string& text) {
  if (int64_t value = 0; absl::SimpleAtoi(absl::StrReplaceAll(text, {{"_", ""}}), &value)) {
    return value;
  }
  // "1.000" is a thousand to many people, so only an exponent may follow a point.
  const std::optional<double> real =
      text.find_first_of("eE") != std::string::npos || text.ends_with(".0") ? ParseReal(text)
                                                                            : std::nullopt;
  constexpr double kLargestExact = 0x1p53;
  if (!real || *real != std::floor(*real) || std::abs(*real) > kLargestExact) return std::nullopt;
  return static_cast<int64_t>(*real);
}

// Sets or appends one value. Returns an empty string, or what the field expects if the value does
// not fit.
std::string_view StoreValue(pb::Message& message, const Field& field, const YAML::Node& node) {
  const pb::Reflection& reflection = *message.GetReflection();
  const auto put = [&](auto set, auto add, auto value) {
    (reflection.*(field.is_repeated() ? add : set))(&message, &field, value);
    return std::string_view();
  };
  const std::string& text = node.Scalar();
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      if (bool value = false; YAML::convert<bool>::decode(node, value)) {
        return put(&pb::Reflection::SetBool, &pb::Reflection::AddBool, value);
      }
      return "true or false";
    case Field::CPPTYPE_DOUBLE:
      if (const auto value = ParseReal(text)) {
        return put(&pb::Reflection::SetDouble, &pb::Reflection::AddDouble, *value);
      }
      return "a number, such as 0.001 or 1e-3";
    case Field::CPPTYPE_INT64:
      if (const auto value = ParseWhole(text)) {
        return put(&pb::Reflection::SetInt64, &pb::Reflection::AddInt64, *value);
      }
      return "a whole number";
    case Field::CPPTYPE_INT32:
      if (const auto value = ParseWhole(text); value && std::in_range<int32_t>(*value)) {
        return put(&pb::Reflection::SetInt32, &pb::Reflection::AddInt32,
                   static_cast<int32_t>(*value));
      }
      return "a whole number below two billion";
    default:
      if (!node.IsScalar()) return "text";
      if (text != ValidUtf8(text)) return "UTF-8; save the file in that encoding";
      if (field.is_repeated()) {
        reflection.AddString(&message, &field, text);
      } else {
        reflection.SetString(&message, &field, text);
      }
      return {};
  }
}

// Returns where a second document begins, if there is one. YAML::LoadAll never returns from a comma
// outside any brackets, so this parses a bounded number of documents instead.
std::optional<YAML::Mark> FindSecondDocument(const std::string& text) {
  struct Listener final : YAML::EventHandler {
    using Mark = YAML::Mark;
    void OnDocumentStart(const Mark& mark) override { start = mark; }
    void OnDocumentEnd() override {}
    void OnNull(const Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
    void OnAlias(const Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
    void OnScalar(const Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  const std::string& /*value*/) override {
      has_content = true;
    }
    void OnSequenceStart(const Mark& /*mark*/, const std::string& /*tag*/,
                         YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {}
    void OnSequenceEnd() override {}
    void OnMapStart(const Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                    YAML::EmitterStyle::value /*style*/) override {}
    void OnMapEnd() override {}

    Mark start;
    bool has_content = false;
  };
  constexpr int kEmptyDocumentsAllowed = 3;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  for (int number = 0;; ++number) {
    Listener listener;
    if (!parser.HandleNextDocument(listener)) return std::nullopt;
    if (number > kEmptyDocumentsAllowed || (number > 0 && listener.has_content)) {
      return listener.start;
    }
  }
}

std::string Describe(const YAML::Node& node) {
  if (node.IsScalar()) return Quote(node.Scalar());
  if (node.IsNull()) return "empty";
  return node.IsMap() ? "a mapping" : "a list";
}

}  // namespace

// Reads from one source: the file, or an override.
class YamlReader::Visitor {
 public:
  Visitor(YamlReader& reader, std::string source, bool has_lines)
      : reader_(reader), source_(std::move(source)), has_lines_(has_lines) {}

  std::string Location(const YAML::Mark& mark) const {
    return has_lines_ && !mark.is_null() ? absl::StrCat(source_, ":", mark.line + 1) : source_;
  }

  absl::StatusOr<const Field*> FindField(const pb::Message& message, std::string_view parent,
                                         const std::string& name, const std::string& where) const {
    if (const Field* field = message.GetDescriptor()->FindFieldByName(name)) return field;
    return BadInput(
        where, ": unknown key ", Quote(JoinKey(parent, name)), "; did you mean '",
        SuggestKey(*reader_.message_.GetDescriptor(), *message.GetDescriptor(), parent, name),
        "'?");
  }

  absl::Status ReadMapping(pb::Message& message, const std::string& parent,
                           const YAML::Node& mapping) {
    std::set<std::string> seen;
    for (const auto& entry : mapping) {
      const std::string where = Location(entry.first.Mark());
      const std::string& name = entry.first.Scalar();
      ASSIGN_OR_RETURN(const Field* field, FindField(message, parent, name, where));
      if (!seen.insert(name).second) {
        return BadInput(where, ": ", JoinKey(parent, name), " is given twice; remove one");
      }
      RETURN_IF_ERROR(ReadField(message, *field, JoinKey(parent, name), entry.second, where));
    }
    return absl::OkStatus();
  }

  absl::Status ReadField(pb::Message& message, const Field& field, const std::string& key,
                         const YAML::Node& node, const std::string& where) {
    const pb::Reflection& reflection = *message.GetReflection();
    reflection.ClearField(&message, &field);
    std::erase_if(reader_.origins_,
                  [&](const auto& origin) { return origin.first.starts_with(key + "."); });
    reader_.origins_[key] = where;
    if (node.IsNull()) return absl::OkStatus();  // This is like leaving the key out.

    if (field.is_map()) return ReadEntries(message, field, key, node, where);
    if (field.message_type() != nullptr) {
      if (node.IsMap()) return ReadMapping(*reflection.MutableMessage(&message, &field), key, node);
      return BadInput(where, ": ", key, " is ", Describe(node), ", but must be a mapping, as in '",
                      field.name(), ": {", field.message_type()->field(0)->name(), ": ...}'");
    }
    if (field.is_repeated() && (!node.IsSequence() || node.size() == 0)) {
      return BadInput(where, ": ", key, " must be a list of one or more items, as in '",
                      field.name(), ": [a, b]'");
    }
    std::vector<YAML::Node> items{node};
    if (field.is_repeated()) items = std::vector<YAML::Node>(node.begin(), node.end());
    for (const YAML::Node& item : items) {
      RETURN_IF_ERROR(CountBytes(item, where));
      if (const std::string_view expected = StoreValue(message, field, item); !expected.empty()) {
        return BadInput(where, ": ", key, field.is_repeated() ? " has an item that is " : " is ",
                        Describe(item), ", but must be ", expected);
      }
    }
    return absl::OkStatus();
  }

  // Sets one entry of a map from text to text, or removes it if `value` is null.
  absl::Status ReadEntry(pb::Message& message, const Field& field, const std::string& key,
                         const YAML::Node& name, const YAML::Node& value,
                         const std::string& where) {
    const pb::Reflection& reflection = *message.GetReflection();
    const pb::Descriptor& type = *field.message_type();
    for (int i = reflection.FieldSize(message, &field) - 1; i >= 0; --i) {
      const pb::Message& old = reflection.GetRepeatedMessage(message, &field, i);
      if (old.GetReflection()->GetString(old, type.map_key()) != name.Scalar()) continue;
      reflection.SwapElements(&message, &field, i, reflection.FieldSize(message, &field) - 1);
      reflection.RemoveLast(&message, &field);
    }
    return value.IsNull() ? absl::OkStatus() : AddEntry(message, field, key, name, value, where);
  }

 private:
  // Enforces kMaxBytes on the values read, as aliases can make a small file expand without bound.
  absl::Status CountBytes(const YAML::Node& node, const std::string& where) {
    bytes_read_ += node.Scalar().size();
    if (bytes_read_ <= kMaxBytes) return absl::OkStatus();
    return BadInput(where, ": with its aliases written out, the job has more than ",
                    kMaxBytes >> 20U, " MiB; keep long values in files of their own");
  }

  absl::Status AddEntry(pb::Message& message, const Field& field, const std::string& key,
                        const YAML::Node& name, const YAML::Node& value, const std::string& where) {
    const pb::Reflection& reflection = *message.GetReflection();
    const pb::Descriptor& type = *field.message_type();
    reader_.origins_[JoinKey(key, name.Scalar())] = where;
    pb::Message& entry = *reflection.AddMessage(&message, &field);
    for (const auto& [part, node] :
         {std::pair(type.map_key(), name), std::pair(type.map_value(), value)}) {
      RETURN_IF_ERROR(CountBytes(node, where));
      if (const std::string_view expected = StoreValue(entry, *part, node); !expected.empty()) {
        return BadInput(where, ": ", key, " has a ", part == type.map_key() ? "name" : "value",
                        " that is ", Describe(node), ", but must be ", expected);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadEntries(pb::Message& message, const Field& field, const std::string& key,
                           const YAML::Node& node, const std::string& where) {
    if (!node.IsMap())
      return BadInput(where, ": ", key, " is ", Describe(node), ", but must be a mapping, as in '",
                      key, ": {NAME: VALUE}'");
    std::set<std::string> seen;
    for (const auto& entry : node) {
      const std::string at = Location(entry.first.Mark());
      const std::string name = Printable(JoinKey(key, entry.first.Scalar()));
      if (!seen.insert(entry.first.Scalar()).second)
        return BadInput(at, ": ", name, " is given twice; remove one");
      if (entry.second.IsNull())
        return BadInput(at, ": ", name, R"( has no value; give one, or "" for an empty one)");
      RETURN_IF_ERROR(AddEntry(message, field, key, entry.first, entry.second, at));
    }
    return absl::OkStatus();
  }

  YamlReader& reader_;
  const std::string source_;
  const bool has_lines_;
  size_t bytes_read_ = 0;
};

absl::Status YamlReader::ReadDocument(const std::string& text) {
  const std::string file_name = Origin("");
  Visitor visitor(*this, file_name, /*has_lines=*/true);
  try {
    const YAML::Node document = YAML::Load(text);
    if (const std::optional<YAML::Mark> extra = FindSecondDocument(text)) {
      return BadInput(visitor.Location(*extra),
                      ": more follows the end of the job; keep one job per file");
    }
    if (!document.IsMap()) {
      return BadInput(
          file_name,
          ": this is not a job file, which is YAML with lines such as 'model: {kind: cnn}'");
    }
    return visitor.ReadMapping(message_, "", document);
  } catch (const YAML::Exception& error) {
    return BadInput(
        visitor.Location(error.mark), ": this is not valid YAML (", absl::CHexEscape(error.msg),
        absl::StrContains(text, '\t') ? "); indent with spaces, not tabs"
                                      : "); check the indentation, brackets and quotes");
  }
}

absl::Status YamlReader::Override(const std::string& assignment) {
  const std::string where = "--set " + Quote(assignment);
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    return BadInput(where, ": write KEY=VALUE, as in optimizer.lr=0.01");
  }
  const std::string value = assignment.substr(equals + 1);
  // An unset shell variable gives an empty value, which must not bring back the default unnoticed.
  if (absl::StripAsciiWhitespace(value).empty()) {
    return BadInput(where, ": the value is empty; give one, or null to remove the key");
  }
  Visitor visitor(*this, where, /*has_lines=*/false);

  pb::Message* message = &message_;
  const Field* field = nullptr;
  std::string key;
  const std::vector<std::string> names = absl::StrSplit(assignment.substr(0, equals), '.');
  for (const std::string& name : names) {
    if (field != nullptr) {
      if (field->is_map()) {
        const YAML::Node entry(assignment.substr(key.size() + 1, equals - key.size() - 1));
        return visitor.ReadEntry(*message, *field, key, entry,
                                 value == "null" ? YAML::Node() : YAML::Node(value), where);
      }
      if (field->message_type() == nullptr) {
        return BadInput(where, ": ", key, " has no keys under it; set it whole");
      }
      message = message->GetReflection()->MutableMessage(message, field);
    }
    ASSIGN_OR_RETURN(field, visitor.FindField(*message, key, name, where));
    key = JoinKey(key, name);
  }
  try {
    const bool is_text = field->cpp_type() == Field::CPPTYPE_STRING && !field->is_repeated();
    return visitor.ReadField(*message, *field, key,
                             is_text && value != "null" ? YAML::Node(value) : YAML::Load(value),
                             where);
  } catch (const YAML::Exception& error) {
    return BadInput(where, ": the value is not valid YAML (", absl::CHexEscape(error.msg), ")");
  }
}

std::string YamlReader::Origin(std::string_view key) const {
  while (true) {
    if (const auto found = origins_.find(key); found != origins_.end()) return found->second;
    if (key.empty()) return "";
    const size_t dot = key.rfind('.');
    key = key.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
}

}  // namespace lockstep::client
