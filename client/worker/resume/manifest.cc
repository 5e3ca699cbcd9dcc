#include "client/worker/resume/manifest.h"

#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/memory/spec_text.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

using Entries = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kRuleNames[] = {"Adam", "SGD", "LAMB", "NovoGrad",
                                      "Adagrad"};

std::string Describe(const TensorSpec& weight, Rule rule,
                     const RunSpec::Trained& trained) {
  std::string text = absl::StrCat(weight.name, " in group ", trained.group);
  if (trained.master) {
    text += trained.master == MasterKind::kRemainder ? " with remainders"
                                                     : " with a master";
  }
  if (rule == Rule::kSgd && !trained.momentum) text += " without momentum";
  const DType gradient = trained.gradient_dtype.value_or(weight.dtype);
  if (gradient != weight.dtype) {
    absl::StrAppend(&text, " with ", std::string(DTypeName(gradient)),
                    " gradients");
  }
  if (trained.state_dtype != DType::kFloat32) {
    absl::StrAppend(&text, " with ", trained.scaled_state ? "scaled " : "",
                    std::string(DTypeName(trained.state_dtype)), " state");
  }
  if (const auto& range = trained.fragment) {
    absl::StrAppend(&text, ", elements ", range->start, " to ",
                    range->start + range->size);
  }
  return text;
}

absl::Status Differs(const std::string& name, const std::string& was,
                     const std::string& now) {
  return absl::FailedPreconditionError(absl::StrCat(
      Printable(name), " was ", Printable(was), " and is now ", Printable(now),
      ". Its state is untouched: undo the change, use another name, or pass "
      "`fresh` to start over"));
}

Entries EntriesOf(const Manifest& manifest) {
  const RunSpec& spec = manifest.spec;
  Entries entries = {{"the number of ranks", absl::StrCat(manifest.ranks)},
                     {"the rank", absl::StrCat(manifest.rank)}};
  for (const TensorSpec& weight : spec.weights) {
    entries.emplace_back("weight " + weight.name, DescribeSpec(weight));
  }
  for (const RunSpec::Shard& shard : spec.shards) {
    entries.emplace_back(
        "the shard " + spec.weights[shard.weight].name,
        absl::StrCat(shard.start ? absl::StrCat("at ", *shard.start) : "part",
                     " of [", absl::StrJoin(shard.whole_shape, ", "), "]"));
  }
  for (const TensorSpec& buffer : spec.buffers) {
    entries.emplace_back("buffer " + buffer.name, DescribeSpec(buffer));
  }
  for (const auto& [name, value] : spec.settings)
    entries.emplace_back(name, value);
  entries.emplace_back("the number of optimizers",
                       absl::StrCat(spec.optimizers.size()));
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    const RunSpec::Optimizer& optimizer = spec.optimizers[i];
    entries.emplace_back(absl::StrCat("the rule of optimizer ", i),
                         kRuleNames[static_cast<int>(optimizer.rule)]);
    size_t position = 0;
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      entries.emplace_back(
          absl::StrCat("parameter ", position++, " of optimizer ", i),
          Describe(spec.weights[trained.weight], optimizer.rule, trained));
    }
  }
  return entries;
}

}  // namespace

absl::Status CompareManifests(const Manifest& stored, const Manifest& given) {
  const Entries before = EntriesOf(stored);
  // As it would be stored, which replaces bytes that are not UTF-8.
  ASSIGN_OR_RETURN(const Manifest written, ParseManifest(WriteManifest(given)));
  const Entries after = EntriesOf(written);
  if (before == after) return absl::OkStatus();
  std::map<std::string, std::string> unmatched(after.begin(), after.end());
  for (const auto& [name, was] : before) {
    const auto now = unmatched.extract(name);
    if (now.empty()) return Differs(name, was, "absent");
    if (now.mapped() != was) return Differs(name, was, now.mapped());
  }
  for (const auto& [name, now] : after) {
    if (unmatched.contains(name)) return Differs(name, "absent", now);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
