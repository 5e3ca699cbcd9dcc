#include "client/worker/resume/manifest.h"

#include <charconv>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Entries = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kRuleNames[] = {"Adam", "SGD", "LAMB", "NovoGrad",
                                      "Adagrad"};

void Append(std::string& manifest, const std::string& name,
            const std::string& value) {
  absl::StrAppend(&manifest, name.size(), ":", name, ",", value.size(), ":",
                  value, ",");
}

// Strides that mean the same as none at all are left out.
bool IsRowMajor(const TensorSpec& spec) {
  if (spec.strides.size() != spec.shape.size()) return spec.strides.empty();
  uint64_t expected = 1;
  for (size_t i = spec.shape.size(); i-- > 0;) {
    if (static_cast<uint64_t>(spec.strides[i]) != expected) return false;
    expected *= spec.shape[i];
  }
  return true;
}

std::string Describe(const TensorSpec& spec) {
  std::string text = absl::StrCat(std::string(DTypeName(spec.dtype)), " [",
                                  absl::StrJoin(spec.shape, ", "), "]");
  if (!IsRowMajor(spec)) {
    absl::StrAppend(&text, " with strides [", absl::StrJoin(spec.strides, ", "),
                    "]");
  }
  return text;
}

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
  return text;
}

std::optional<std::string> TakeNetstring(std::string_view& text) {
  size_t size = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), size);
  text.remove_prefix(end - text.data());
  if (error != std::errc() || text.size() < 2 || size > text.size() - 2 ||
      text[0] != ':' || text[size + 1] != ',') {
    return std::nullopt;
  }
  std::string value(text.substr(1, size));
  text.remove_prefix(size + 2);
  return value;
}

absl::StatusOr<Entries> Parse(std::string_view manifest) {
  Entries entries;
  while (!manifest.empty()) {
    std::optional<std::string> name = TakeNetstring(manifest);
    std::optional<std::string> value = TakeNetstring(manifest);
    if (!name || !value) {
      return absl::DataLossError("its description has been overwritten");
    }
    entries.emplace_back(*std::move(name), *std::move(value));
  }
  return entries;
}

absl::Status Differs(const std::string& name, const std::string& was,
                     const std::string& now) {
  return absl::FailedPreconditionError(absl::StrCat(
      absl::Utf8SafeCEscape(name), " was ", absl::Utf8SafeCEscape(was),
      " and is now ", absl::Utf8SafeCEscape(now),
      ". Its state is untouched: undo the change, use another name, or pass "
      "`fresh` to start over"));
}

}  // namespace

std::string WriteManifest(const RunSpec& spec, int ranks) {
  std::string manifest;
  Append(manifest, "the number of ranks", absl::StrCat(ranks));
  for (const TensorSpec& weight : spec.weights) {
    Append(manifest, "weight " + weight.name, Describe(weight));
  }
  for (const TensorSpec& buffer : spec.buffers) {
    Append(manifest, "buffer " + buffer.name, Describe(buffer));
  }
  for (const auto& [name, value] : spec.settings) Append(manifest, name, value);
  Append(manifest, "the number of optimizers",
         absl::StrCat(spec.optimizers.size()));
  for (size_t i = 0; i < spec.optimizers.size(); ++i) {
    const RunSpec::Optimizer& optimizer = spec.optimizers[i];
    Append(manifest, absl::StrCat("the rule of optimizer ", i),
           kRuleNames[static_cast<int>(optimizer.rule)]);
    size_t position = 0;
    for (const RunSpec::Trained& trained : optimizer.parameters) {
      Append(manifest,
             absl::StrCat("parameter ", position++, " of optimizer ", i),
             Describe(spec.weights[trained.weight], optimizer.rule, trained));
    }
  }
  return manifest;
}

absl::Status CompareManifests(std::string_view stored, std::string_view given) {
  if (stored == given) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Entries before, Parse(stored));
  ASSIGN_OR_RETURN(const Entries after, Parse(given));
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
