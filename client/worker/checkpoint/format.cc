#include "client/worker/checkpoint/format.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr char kMetadataKey[] = "__metadata__";
constexpr char kChecksums[] = "gpumemd/checksums";
constexpr uint64_t kDataAlignment = 4096;

struct FileType {
  std::string_view name;
  DType dtype;
  // Of one value, if that is less than an element of `dtype`.
  int packed_bits = 0;
};

// Every release of safetensors has these.
constexpr FileType kTypes[] = {
    {"F32", DType::kFloat32},       {"F16", DType::kFloat16},
    {"BF16", DType::kBFloat16},     {"F64", DType::kFloat64},
    {"I8", DType::kInt8},           {"I16", DType::kInt16},
    {"I32", DType::kInt32},         {"I64", DType::kInt64},
    {"U8", DType::kUInt8},          {"U16", DType::kUInt16},
    {"U32", DType::kUInt32},        {"U64", DType::kUInt64},
    {"BOOL", DType::kBool},         {"F8_E4M3", DType::kFloat8E4M3FN},
    {"F8_E5M2", DType::kFloat8E5M2}};
// These are read, and never written. PyTorch has no type of 6 bits.
constexpr FileType kLaterTypes[] = {{"C64", DType::kComplex64},
                                    {"F8_E4M3FNUZ", DType::kFloat8E4M3FNUZ},
                                    {"F8_E5M2FNUZ", DType::kFloat8E5M2FNUZ},
                                    {"F8_E8M0", DType::kFloat8E8M0FNU},
                                    {"F4", DType::kFloat4E2M1FNX2, 4},
                                    {"F6_E2M3", DType::kUInt8, 6},
                                    {"F6_E3M2", DType::kUInt8, 6}};

// Empty for one that is not written.
std::string_view NameOf(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &FileType::dtype);
  return found != std::end(kTypes) ? found->name : "";
}

const FileType* TypeNamed(std::string_view name) {
  for (const auto types : {std::span<const FileType>(kTypes),
                           std::span<const FileType>(kLaterTypes)}) {
    const auto found = std::ranges::find(types, name, &FileType::name);
    if (found != types.end()) return &*found;
  }
  return nullptr;
}

Json Entry(const Stored& tensor, uint64_t data_begin) {
  const uint64_t begin = tensor.position - data_begin;
  return {{"dtype", NameOf(tensor.dtype)},
          {"shape", tensor.shape},
          {"data_offsets", {begin, begin + tensor.bytes}}};
}

absl::Status Damaged(const std::string& how) {
  return absl::DataLossError("its header is damaged: " + how);
}

std::optional<std::vector<int64_t>> Numbers(const Json& entry,
                                            const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Json& number : *list) {
    if (!number.is_number_unsigned() || number.get<int64_t>() < 0) {
      return std::nullopt;
    }
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

absl::StatusOr<Stored> ParseEntry(const std::string& name, const Json& entry,
                                  uint64_t data_begin) {
  const auto refuse = [&](const std::string& why) {
    return Damaged("the entry " + Quote(name) + " makes no sense, as " + why);
  };
  const auto dtype = entry.find("dtype");
  auto shape = Numbers(entry, "shape");
  const auto range = Numbers(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !range ||
      range->size() != 2) {
    return refuse("it needs a dtype, a shape and two offsets, none negative");
  }
  const FileType* type = TypeNamed(dtype->get_ref<const std::string&>());
  if (type == nullptr) {
    return refuse("its dtype " + Quote(dtype->get<std::string>()) +
                  " is unknown");
  }
  auto bits = static_cast<int64_t>(
      type->packed_bits != 0 ? type->packed_bits : 8 * DTypeSize(type->dtype));
  for (const int64_t size : *shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) {
      return refuse("its shape is too large");
    }
  }
  const int64_t bytes = range->back() - range->front();
  if (bits % 8 != 0 || bits / 8 != bytes) {
    return refuse(absl::StrCat(
        std::string(type->name), " [", absl::StrJoin(*shape, ", "),
        "] does not take the ", bytes, " bytes between its offsets"));
  }
  if (type->packed_bits != 0) {
    // A scalar has been refused. Rows that end inside a byte are run together.
    const int per_group = 8 / std::gcd(8, type->packed_bits);
    if (shape->back() % per_group == 0) {
      shape->back() =
          shape->back() / per_group * (per_group * type->packed_bits / 8);
    } else {
      shape = std::vector{bytes};
    }
  }
  return Stored{type->dtype, *std::move(shape), static_cast<uint64_t>(bytes),
                data_begin + range->front()};
}

absl::StatusOr<Metadata> ParseMetadata(const Json& header) {
  Metadata metadata;
  const auto found = header.find(kMetadataKey);
  if (found != header.end() && found->is_object()) {
    for (const auto& [key, value] : found->items()) {
      if (!value.is_string()) return Damaged(Quote(key) + " is no text");
      metadata[key] = value.get<std::string>();
    }
  }
  return metadata;
}

absl::Status CheckFormat(const Metadata& metadata) {
  const auto format = metadata.find(kFormatKey);
  if (format == metadata.end()) {
    return absl::FailedPreconditionError(
        "it is safetensors, but no snapshot of gpumemd; load it with "
        "`gpumemctl load` or the safetensors library");
  }
  if (format->second != kFirstFormat && format->second != kLatestFormat) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it has format ", Quote(format->second), ", and this library reads ",
        "up to ", kLatestFormat, "; upgrade gpumemd"));
  }
  return absl::OkStatus();
}

// Where the last tensor ends.
absl::StatusOr<uint64_t> EndOfData(const Layout& layout) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> ranges;
  for (const auto& [name, tensor] : layout.tensors) {
    ranges.emplace_back(tensor.position, tensor.bytes, name);
  }
  std::ranges::sort(ranges);
  uint64_t end = layout.data_begin;
  for (const auto& [position, bytes, name] : ranges) {
    if (position != end || __builtin_add_overflow(end, bytes, &end)) {
      return Damaged("its tensors overlap or leave a gap, before " +
                     Quote(name));
    }
  }
  return end;
}

}  // namespace

std::string Describe(const Stored& tensor) {
  return absl::StrCat(std::string(DTypeName(tensor.dtype)), " [",
                      absl::StrJoin(tensor.shape, ", "), "]");
}

std::pair<std::string, Stored> StoredAs(const TensorSpec& spec) {
  const int64_t elements = std::reduce(spec.shape.begin(), spec.shape.end(),
                                       int64_t{1}, std::multiplies());
  std::vector<size_t> order(spec.shape.size());
  std::iota(order.begin(), order.end(), 0);
  // Whether memory is filled by going through the dimensions in that order.
  const auto fills = [&] {
    int64_t expected = elements;
    return elements == 0 || spec.strides.empty() ||
           std::ranges::all_of(order, [&](size_t d) {
             expected /= spec.shape[d];
             return spec.shape[d] == 1 || spec.strides[d] == expected;
           });
  };
  std::string name = spec.name;
  if (!fills()) {
    std::ranges::sort(order, {},
                      [&](size_t d) { return std::pair(-spec.strides[d], d); });
    absl::StrAppend(&name, "@", absl::StrJoin(order, ","));
  }
  int64_t span = elements;
  if (!fills()) {
    span = 1;
    for (const size_t d : order) span += (spec.shape[d] - 1) * spec.strides[d];
  }
  Stored stored = {.dtype = spec.dtype, .bytes = span * DTypeSize(spec.dtype)};
  if (!fills() || NameOf(spec.dtype).empty()) {
    return {
        spec.name + "@bytes",
        {DType::kUInt8, {static_cast<int64_t>(stored.bytes)}, stored.bytes}};
  }
  for (const size_t d : order) stored.shape.push_back(spec.shape[d]);
  return {std::move(name), std::move(stored)};
}

absl::StatusOr<std::string> Arrange(Layout& layout) {
  // The widest elements come first, so that every tensor is aligned.
  uint64_t data_bytes = 0;
  Json header = Json::object();
  for (const uint64_t width : {8, 4, 2, 1}) {
    for (auto& [name, tensor] : layout.tensors) {
      if (DTypeSize(tensor.dtype) != width) continue;
      if (name == kMetadataKey || name == kChecksums) {
        return absl::InvalidArgumentError("the file needs the name " +
                                          Quote(name) + "; rename that tensor");
      }
      tensor.position = data_bytes;
      header[name] = Entry(tensor, 0);
      data_bytes += tensor.bytes;
    }
  }
  layout.metadata.try_emplace(kFormatKey, kFirstFormat);
  layout.metadata["format"] = "pt";  // Hugging Face's loaders look for it.
  header[kMetadataKey] = layout.metadata;

  // The header describes the checksums, whose number depends on its length.
  std::string text;
  layout.data_begin = 0;
  do {
    layout.data_begin = (kLengthBytes + text.size() + kDataAlignment - 1) /
                        kDataAlignment * kDataAlignment;
    layout.data_end = layout.data_begin + data_bytes;
    header[kChecksums] = Entry({DType::kUInt8,
                                {static_cast<int64_t>(layout.blocks()), 4},
                                4 * layout.blocks(),
                                data_bytes},
                               0);
    text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  } while (kLengthBytes + text.size() > layout.data_begin);
  const uint64_t length = layout.data_begin - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        "its tensors' names take more than the 100 MB that safetensors allows");
  }
  for (auto& [name, tensor] : layout.tensors) {
    tensor.position += layout.data_begin;
  }
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) +
         text;
}

absl::StatusOr<Layout> ParseHeader(std::string_view json, uint64_t file_bytes,
                                   Accept accept) {
  const Json header = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return Damaged("it is no JSON object");
  Layout layout = {.data_begin = kLengthBytes + json.size(),
                   .data_end = file_bytes};
  ASSIGN_OR_RETURN(layout.metadata, ParseMetadata(header));
  layout.has_checksums =
      accept == Accept::kSnapshots ||
      (header.contains(kChecksums) && layout.metadata.contains(kFormatKey));
  if (layout.has_checksums) RETURN_IF_ERROR(CheckFormat(layout.metadata));
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) continue;
    ASSIGN_OR_RETURN(layout.tensors[name],
                     ParseEntry(name, entry, layout.data_begin));
  }
  ASSIGN_OR_RETURN(const uint64_t end, EndOfData(layout));
  if (end != file_bytes) {
    return absl::DataLossError(absl::StrCat(
        end > file_bytes ? "it is truncated" : "it is too long", ": it has ",
        file_bytes, " bytes, and its header describes ", end));
  }
  if (!layout.has_checksums) return layout;
  const auto checksums = layout.tensors.extract(kChecksums);
  if (!checksums.empty()) layout.data_end = checksums.mapped().position;
  if (checksums.empty() || checksums.mapped().bytes != 4 * layout.blocks() ||
      layout.file_bytes() != file_bytes) {
    return Damaged("its checksums are not in their place");
  }
  return layout;
}

uint32_t ChecksumShare(const Layout& layout, uint64_t position,
                       std::span<const char> bytes) {
  const uint64_t block_end =
      std::min(layout.data_end, (position / kBlockBytes + 1) * kBlockBytes);
  const uLong own =
      crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  return crc32_combine(
      own, 0, static_cast<z_off_t>(block_end - position - bytes.size()));
}

}  // namespace gpumemd::snapshot
