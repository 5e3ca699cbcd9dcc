#include <nlohmann/json.hpp>
#include <stdexcept>

#include "client/worker/resume/layout.h"
#include "client/worker/resume/manifest.h"

namespace gpumemd {
namespace {

using Json = nlohmann::json;

// In the order of the enums.
constexpr std::string_view kRules[] = {"adam", "sgd", "lamb", "novograd",
                                       "adagrad"};
constexpr std::string_view kMasters[] = {"following", "leading", "remainder"};

template <typename Enum>
Enum Find(std::span<const std::string_view> names, const Json& name) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  if (found == names.end()) throw std::invalid_argument("unknown name");
  return static_cast<Enum>(found - names.begin());
}

DType ReadDType(const Json& name) {
  const absl::StatusOr<DType> dtype = ParseDType(name.get<std::string>());
  if (!dtype.ok()) throw std::invalid_argument("unknown dtype");
  return *dtype;
}

Json Write(const std::vector<TensorSpec>& specs) {
  Json all = Json::array();
  for (const TensorSpec& spec : specs) {
    all.push_back({{"name", spec.name},
                   {"dtype", DTypeName(spec.dtype)},
                   {"shape", spec.shape},
                   {"strides", spec.strides}});
  }
  return all;
}

std::vector<TensorSpec> ReadTensors(const Json& all) {
  std::vector<TensorSpec> specs;
  for (const Json& json : all) {
    TensorSpec& spec = specs.emplace_back();
    json.at("name").get_to(spec.name);
    spec.dtype = ReadDType(json.at("dtype"));
    json.at("shape").get_to(spec.shape);
    json.at("strides").get_to(spec.strides);
  }
  return specs;
}

Json Write(const RunSpec::Trained& trained) {
  Json json = {{"weight", trained.weight},
               {"group", trained.group},
               {"momentum", trained.momentum},
               {"replicas", trained.replicas},
               {"state_dtype", DTypeName(trained.state_dtype)},
               {"scaled_state", trained.scaled_state}};
  if (trained.master) {
    json["master"] = kMasters[static_cast<size_t>(*trained.master)];
  }
  if (trained.gradient_dtype) {
    json["gradient_dtype"] = DTypeName(*trained.gradient_dtype);
  }
  if (trained.fragment) {
    json["fragment"] = {trained.fragment->start, trained.fragment->size};
  }
  return json;
}

RunSpec::Trained ReadTrained(const Json& json) {
  RunSpec::Trained trained = {.weight = json.at("weight"),
                              .group = json.at("group"),
                              .momentum = json.at("momentum"),
                              .replicas = json.at("replicas"),
                              .state_dtype = ReadDType(json.at("state_dtype")),
                              .scaled_state = json.at("scaled_state")};
  if (json.contains("master")) {
    trained.master = Find<MasterKind>(kMasters, json["master"]);
  }
  if (json.contains("gradient_dtype")) {
    trained.gradient_dtype = ReadDType(json["gradient_dtype"]);
  }
  if (json.contains("fragment")) {
    trained.fragment = {json["fragment"].at(0), json["fragment"].at(1)};
  }
  return trained;
}

Manifest Read(const Json& json) {
  Manifest manifest = {.rank = json.at("rank"), .ranks = json.at("ranks")};
  RunSpec& spec = manifest.spec;
  spec.weights = ReadTensors(json.at("weights"));
  spec.buffers = ReadTensors(json.at("buffers"));
  json.at("settings").get_to(spec.settings);
  for (const Json& listed : json.at("shards")) {
    RunSpec::Shard& shard = spec.shards.emplace_back();
    listed.at("weight").get_to(shard.weight);
    listed.at("whole_shape").get_to(shard.whole_shape);
    if (listed.contains("start")) shard.start = listed["start"].get<uint64_t>();
  }
  for (const Json& listed : json.at("optimizers")) {
    RunSpec::Optimizer& optimizer = spec.optimizers.emplace_back();
    optimizer.rule = Find<Rule>(kRules, listed.at("rule"));
    listed.at("gathered").get_to(optimizer.gathered);
    for (const Json& trained : listed.at("parameters")) {
      optimizer.parameters.push_back(ReadTrained(trained));
    }
  }
  return manifest;
}

}  // namespace

std::string WriteManifest(const Manifest& manifest) {
  const RunSpec& spec = manifest.spec;
  Json shards = Json::array();
  for (const RunSpec::Shard& shard : spec.shards) {
    shards.push_back(
        {{"weight", shard.weight}, {"whole_shape", shard.whole_shape}});
    if (shard.start) shards.back()["start"] = *shard.start;
  }
  Json optimizers = Json::array();
  for (const RunSpec::Optimizer& optimizer : spec.optimizers) {
    Json parameters = Json::array();
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      parameters.push_back(Write(trained));
    }
    optimizers.push_back({{"rule", kRules[static_cast<size_t>(optimizer.rule)]},
                          {"gathered", optimizer.gathered},
                          {"parameters", std::move(parameters)}});
  }
  Json settings = Json::array();
  for (const auto& [name, value] : spec.settings) {
    settings.push_back(Json::array({name, value}));
  }
  const Json json = {{"format", kRunFormat},
                     {"rank", manifest.rank},
                     {"ranks", manifest.ranks},
                     {"weights", Write(spec.weights)},
                     {"buffers", Write(spec.buffers)},
                     {"shards", std::move(shards)},
                     {"optimizers", std::move(optimizers)},
                     {"settings", std::move(settings)}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

absl::StatusOr<Manifest> ParseManifest(std::string_view text) {
  absl::Status damaged =
      absl::DataLossError("its description has been overwritten");
  try {
    const Json json = Json::parse(text);
    if (json.at("format") != kRunFormat) {
      return absl::FailedPreconditionError(
          "its description has another format; upgrade gpumemd");
    }
    Manifest manifest = Read(json);
    const bool placed = manifest.rank >= 0 && manifest.rank < manifest.ranks;
    if (placed && CheckRunSpec(manifest.spec).ok()) return manifest;
  } catch (const Json::exception&) {
    return damaged;
  } catch (const std::invalid_argument&) {
    return damaged;
  }
  return damaged;
}

}  // namespace gpumemd
