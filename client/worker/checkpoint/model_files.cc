#include "client/worker/checkpoint/model_files.h"

#include <algorithm>
#include <filesystem>
#include <future>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/worker/state/digester.h"
#include "platform/errors.h"
#include "platform/files.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
// The names of the tensors in each shard.
using Shards = std::map<std::string, std::set<std::string>>;

constexpr char kExtension[] = ".safetensors";

// Such as model.safetensors.index.json, or model.safetensors.index.fp16.json.
bool IsIndex(const std::string& name) {
  return absl::StrContains(name, ".safetensors.index.") &&
         name.ends_with(".json");
}

// The name of the folder's one index, or else of its one file.
absl::StatusOr<std::string> ChooseIn(const std::string& folder) {
  std::set<std::string> indexes;
  std::set<std::string> files;
  for (const std::string& name : ListDirectory(folder)) {
    if (name.starts_with(".")) continue;
    if (IsIndex(name)) indexes.insert(name);
    if (name.ends_with(kExtension)) files.insert(name);
  }
  std::set<std::string> choices = indexes.empty() ? files : indexes;
  // Saving a model as one file can leave the index of its earlier shards.
  for (const std::string& file : files) {
    if (indexes.contains(file + ".index.json")) choices.insert(file);
  }
  if (choices.empty()) {
    return absl::NotFoundError(
        "the folder has no .safetensors file and no index of shards, or may "
        "not be read");
  }
  const std::string& first = *choices.begin();
  if (indexes.empty() && absl::StrContains(first, "-of-0")) {
    return absl::NotFoundError(
        "the folder has shards, such as " + Quote(first) +
        ", and no .safetensors.index.json; fetch that too");
  }
  if (choices.size() == 1) return first;
  return absl::InvalidArgumentError("the folder has both " + Quote(first) +
                                    " and " + Quote(*choices.rbegin()) +
                                    "; give the path of the one to load");
}

absl::StatusOr<Shards> ReadIndex(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  const Json index = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (index.is_discarded()) {
    return absl::DataLossError("its index is truncated, or no JSON in UTF-8");
  }
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    return absl::DataLossError("its index lists no tensor under `weight_map`");
  }
  Shards shards;
  for (const auto& [tensor, file] : map->items()) {
    const fs::path name =
        fs::path(file.is_string() ? file.get<std::string>() : "")
            .lexically_normal();
    if (name.empty() || name.is_absolute() || *name.begin() == "..") {
      return absl::DataLossError("its index gives " + Quote(tensor) +
                                 " no file inside the folder");
    }
    shards[name].insert(tensor);
  }
  return shards;
}

absl::Status CompareWithIndex(const Catalog& stored,
                              const std::set<std::string>& listed) {
  const auto disagree = [](const std::string& how) {
    return absl::DataLossError(
        how + "; take the index and the shards from the same checkpoint");
  };
  for (const std::string& name : listed) {
    if (stored.contains(name)) continue;
    return disagree("it lacks " + Quote(name) + ", which the index puts there");
  }
  for (const auto& [name, tensor] : stored) {
    if (listed.contains(name)) continue;
    return disagree("it has " + Quote(name) +
                    ", which the index does not put there");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelFiles> ModelFiles::Open(const std::string& path) {
  std::error_code ignored;  // Opening the file reports it.
  fs::path chosen = path;
  std::string context;
  if (fs::is_directory(chosen, ignored)) {
    ASSIGN_OR_RETURN(const std::string name, ChooseIn(path));
    chosen /= name;
    context = Quote(name);
  }
  ModelFiles files;
  RETURN_IF_ERROR(chosen.extension() == ".json" &&
                          fs::is_regular_file(chosen, ignored)
                      ? files.AddShards(chosen)
                      : files.AddFile(chosen, context));
  ASSIGN_OR_RETURN(files.identity_, files.Identify());
  return files;
}

absl::Status ModelFiles::AddFile(const std::string& path, std::string context) {
  absl::StatusOr<Reader> reader = Reader::Open(path, Accept::kAnySafetensors);
  if (!reader.ok()) {
    return context.empty() ? reader.status()
                           : WithContext(reader.status(), context);
  }
  File& file =
      files_.emplace_back(File{std::move(context), *std::move(reader)});
  std::multimap<uint64_t, const Catalog::value_type*> by_position;
  for (const auto& entry : file.reader.layout().tensors) {
    by_position.emplace(entry.second.position, &entry);
  }
  for (const auto& [position, entry] : by_position) {
    const auto& [name, stored] = *entry;
    specs_.push_back({name, stored.dtype, stored.shape});
    file.ranges.push_back({position, stored.bytes, nullptr});
  }
  return absl::OkStatus();
}

absl::Status ModelFiles::AddShards(const std::string& index) {
  ASSIGN_OR_RETURN(const Shards shards, ReadIndex(index));
  for (const auto& [name, listed] : shards) {
    const std::string context = "its shard " + Quote(name);
    RETURN_IF_ERROR(AddFile(fs::path(index).parent_path() / name, context));
    RETURN_IF_ERROR(WithContext(
        CompareWithIndex(files_.back().reader.layout().tensors, listed),
        context));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ModelFiles::Identify() const {
  std::string all;
  for (const File& file : files_) {
    ASSIGN_OR_RETURN(const std::string own, file.reader.Identity());
    all += own;
  }
  return absl::StrCat(
      absl::Hex(state::DigestOf(all.data(), all.size()), absl::kZeroPad16));
}

absl::Status ModelFiles::LoadInto(Pool& pool, const Progress& progress) const {
  uint64_t bytes = 0;
  for (const File& file : files_) bytes += file.reader.layout().data_end;
  // Pinning and the daemon's allocation are both slow, so they overlap.
  Lanes lanes = Reader::LanesFor(pool.device(), bytes);
  auto prepared = std::async([&] { return lanes.Prepare(); });
  ASSIGN_OR_RETURN(const auto tensors, pool.GetOrCreateTensors(specs_));
  RETURN_IF_ERROR(prepared.get());

  std::vector<std::vector<Reader::Range>> ranges;
  ranges.reserve(files_.size());
  std::vector<Reader::Order> orders;
  auto tensor = tensors.begin();
  for (const File& file : files_) {
    for (Reader::Range& range : ranges.emplace_back(file.ranges)) {
      range.data = static_cast<char*>((tensor++)->data());
    }
    orders.push_back({&file.reader, ranges.back(), file.context});
  }
  RETURN_IF_ERROR(Reader::Fetch(orders, lanes, progress));
  ASSIGN_OR_RETURN(const std::string now, Identify());
  if (now == identity_) return absl::OkStatus();
  return absl::AbortedError(
      "it changed while it was being read; load it once it is complete");
}

}  // namespace gpumemd::snapshot
