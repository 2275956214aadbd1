#include "worker/builtin/export.h"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <google/protobuf/util/json_util.h>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.h"
#include "common/base/status.h"
#include "common/os/files.h"
#include "worker/builtin/models.h"
#include "worker/builtin/pt_file.h"
#include "worker/builtin/train.h"

namespace lockstep::builtin {
namespace {

using Json = nlohmann::json;
using TensorViews = std::span<const checkpoint::TensorView>;

// pt_file.h describes the trees that these two build.
Json TensorNode(const std::string& name) { return Json::array({"tensor", name, false, nullptr}); }
void AddEntry(Json& dict, Json key, Json value) {
  dict.push_back(Json::array({std::move(key), std::move(value)}));
}

// Python's JSON has NaN, Infinity and integers of any size, which become tagged nodes here.
std::string StandardJson(std::string_view text) {
  std::string json;
  while (!text.empty()) {
    size_t length = 1;
    if (text[0] == '"') {
      while (length < text.size() && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
      ++length;
    } else {
      length = std::max<size_t>(1, text.find_first_of("[],"));
    }
    const std::string_view token = text.substr(0, length);
    text.remove_prefix(token.size());
    const bool is_integer = token.find_first_not_of("-0123456789") == std::string_view::npos;
    if (token == "NaN" || token == "Infinity" || token == "-Infinity") {
      absl::StrAppend(&json, R"(["float",")", token, R"("])");
    } else if (int64_t number = 0; is_integer && !absl::SimpleAtoi(token, &number)) {
      json += R"(["integer of over 64 bits"])";
    } else {
      json += token;
    }
  }
  return json;
}

absl::StatusOr<Json> PythonOptimizerTree(TensorViews tensors) {
  const auto structure = std::ranges::find(tensors, "_structure", &checkpoint::TensorView::name);
  if (structure == tensors.end()) return BadInput("it is not the state of a Python optimizer");
  Json tree = Json::array();
  for (Json& entry : Json::parse(StandardJson(structure->bytes))) {
    // Lockstep has added these two to the optimizer's own entries.
    if (entry.is_array() && (entry.at(0) == "group_members" || entry.at(0) == "on_gpu")) continue;
    tree.push_back(std::move(entry));
  }
  return tree;
}

// Returns the keys of the job file that a checkpoint's definition has for the optimizer's sake.
absl::StatusOr<v1::JobSpec> SpecOf(const Json& definition) {
  Json nested;
  for (const auto& [key, text] : definition.items()) {
    if (!key.starts_with("model.") && !key.starts_with("optimizer.") &&
        !key.starts_with("schedule.")) {
      continue;
    }
    const Json value = Json::parse(text.get<std::string>(), nullptr, /*allow_exceptions=*/false);
    nested[Json::json_pointer("/" + absl::StrReplaceAll(key, {{".", "/"}}))] =
        value.is_discarded() ? text : value;
  }
  v1::JobSpec spec;
  RETURN_IF_ERROR(google::protobuf::util::JsonStringToMessage(nested.dump(), &spec));
  return spec;
}

// Returns the names in the order of parameters(), from the narrowest model with the same layers.
absl::StatusOr<std::vector<std::string>> ParameterNames(v1::ModelSpec spec) {
  std::ranges::fill(*spec.mutable_hidden(), 1);
  std::ranges::fill(*spec.mutable_channels(), 1);
  spec.set_classes(1);
  spec.set_width(1);
  spec.set_context(1);
  spec.set_vocab_size(1);
  const int64_t side = int64_t{1} << std::min(spec.channels_size(), 20);
  ASSIGN_OR_RETURN(const auto network, MakeNetwork(spec, {side, side}));
  return network->named_parameters().keys();
}

// Returns the group that the optimizer's namesake in torch.optim would have, without parameters.
Json GroupOf(const v1::OptimizerSpec& spec, double rate) {
  Json settings = {
      {"lr", rate},        {"initial_lr", spec.lr()}, {"weight_decay", spec.weight_decay()},
      {"maximize", false}, {"differentiable", false}, {"foreach", nullptr},
      {"fused", nullptr}};
  if (spec.kind() == "sgd") {
    settings.update(
        {{"momentum", spec.momentum()}, {"dampening", 0}, {"nesterov", spec.nesterov()}});
  } else {
    settings.update({{"betas", Json::array({"tuple", spec.betas().at(0), spec.betas().at(1)})},
                     {"eps", spec.eps()},
                     {"amsgrad", false},
                     {"capturable", false},
                     {"decoupled_weight_decay", true}});
  }
  Json group = Json::array({"dict"});
  for (const auto& [key, value] : settings.items()) AddEntry(group, key, value);
  return group;
}

absl::StatusOr<Json> BuiltinOptimizerTree(TensorViews tensors, const v1::JobSpec& spec,
                                          double rate) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ParameterNames(spec.model()));
  Json state = Json::array({"dict"});
  Json indices = Json::array({"list"});
  Json listed_names = Json::array({"list"});
  size_t used = 0;
  for (int index = 0; const std::string& name : names) {
    Json slots = Json::array({"dict"});
    // The tensors are named PARAMETER.SLOT.
    for (const checkpoint::TensorView& tensor : tensors) {
      if (tensor.name.starts_with(name + "."))
        AddEntry(slots, tensor.name.substr(name.size() + 1), TensorNode(tensor.name));
    }
    used += slots.size() - 1;
    if (slots.size() > 1) AddEntry(state, index, std::move(slots));
    indices.push_back(index++);
    listed_names.push_back(name);
  }
  if (used != tensors.size()) return BadInput("the optimizer's state does not fit the job's model");
  Json group = GroupOf(spec.optimizer(), rate);
  AddEntry(group, "params", std::move(indices));
  AddEntry(group, "param_names", std::move(listed_names));
  Json tree = Json::array({"dict"});
  AddEntry(tree, "state", std::move(state));
  AddEntry(tree, "param_groups", Json::array({"list", std::move(group)}));
  return tree;
}

}  // namespace

absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(safetensors));
  ASSIGN_OR_RETURN(const auto tensors, checkpoint::DecodeFile(file.bytes()));
  Json tree = Json::array({"dict"});
  for (const checkpoint::TensorView& tensor : tensors)
    AddEntry(tree, tensor.name, TensorNode(tensor.name));
  return WritePtFile(tree, tensors, output);
}

absl::StatusOr<std::string> ConvertOptimizerToPt(const std::filesystem::path& safetensors,
                                                 const std::filesystem::path& output,
                                                 const std::string& job) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(safetensors));
  ASSIGN_OR_RETURN(const auto tensors, checkpoint::DecodeFile(file.bytes()));
  if (job.empty()) {
    ASSIGN_OR_RETURN(const Json tree, PythonOptimizerTree(tensors));
    RETURN_IF_ERROR(WritePtFile(tree, tensors, output));
    return "";
  }
  const Json saved = Json::parse(job);
  ASSIGN_OR_RETURN(const v1::JobSpec spec, SpecOf(saved.at("definition")));
  const Schedule schedule = MakeSchedule(spec, saved.value("total_steps", int64_t{0}));
  // PyTorch's schedulers also leave the next step's rate in the optimizer.
  const int64_t next = saved.at("step").get<int64_t>() + 1;
  const bool knows_rate = schedule.cosine_until != 0 || next <= schedule.warmup_steps;
  ASSIGN_OR_RETURN(
      const Json tree,
      BuiltinOptimizerTree(tensors, spec, knows_rate ? schedule.at(next) : schedule.lr));
  RETURN_IF_ERROR(WritePtFile(tree, tensors, output));
  if (knows_rate) return "";
  return "this checkpoint does not say how long its cosine schedule is, so `lr` is the schedule's "
         "peak; set the rate after loading";
}

}  // namespace lockstep::builtin
