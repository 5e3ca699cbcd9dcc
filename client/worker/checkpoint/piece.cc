#include "client/worker/checkpoint/piece.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu/columns.h"
#include "platform/status_macros.h"

namespace gpumemd::snapshot {
namespace {

using Form = Piece::Form;
using kernels::kCompactGroup;
using kernels::kScaleBlock;

bool IsCompact(const Piece& piece) {
  return DTypeSize(piece.scaled_dtype) == 1;
}

kernels::cpu::Sign SignOf(const Piece& piece) {
  return piece.scaled_dtype == DType::kUInt8 ? kernels::cpu::Sign::kNonNegative
                                             : kernels::cpu::Sign::kAny;
}

// The values of `array` that serve elements `first` to `end`, `each` a value.
template <typename T>
absl::StatusOr<std::vector<T>> Download(const char* array, uint64_t first,
                                        uint64_t end, uint64_t each,
                                        Copier& copier) {
  std::vector<T> values((end + each - 1) / each - first / each);
  RETURN_IF_ERROR(copier.Copy(values.data(), array + first / each * sizeof(T),
                              values.size() * sizeof(T)));
  RETURN_IF_ERROR(copier.Wait());
  return values;
}

absl::Status UnpackScaled(const Piece& piece, uint64_t first,
                          std::span<char> into, Copier& copier) {
  const uint64_t end = first + into.size() / 4;
  ASSIGN_OR_RETURN(const auto halves,
                   Download<uint16_t>(piece.data, first, end, 1, copier));
  ASSIGN_OR_RETURN(const auto scales, Download<float>(piece.scales, first, end,
                                                      kScaleBlock, copier));
  for (uint64_t i = 0; i < halves.size(); ++i) {
    const float value = scales[(first % kScaleBlock + i) / kScaleBlock] *
                        (piece.scaled_dtype == DType::kFloat16
                             ? kernels::Float16::Widen(halves[i])
                             : kernels::BFloat16::Widen(halves[i]));
    std::memcpy(&into[4 * i], &value, 4);
  }
  return absl::OkStatus();
}

absl::Status PackScaled(std::string_view bytes, const Piece& piece,
                        Copier& copier) {
  std::vector<uint16_t> halves;
  std::vector<float> scales;
  std::array<float, kScaleBlock> room;
  for (uint64_t at = 0; at < bytes.size(); at += sizeof(room)) {
    const std::span block(
        room.data(),
        bytes.copy(reinterpret_cast<char*>(room.data()), sizeof(room), at) / 4);
    uint32_t largest = 1;
    for (const float value : block) {
      largest = std::max(largest, kernels::MagnitudeBits(value));
    }
    // Less 1, so that one which was rounded up to a power of two keeps its
    // scale, and its block every bit.
    const kernels::BlockScale scale = kernels::ScaleFor(largest - 1);
    scales.push_back(scale.scale);
    for (const float value : block) {
      halves.push_back(piece.scaled_dtype == DType::kFloat16
                           ? kernels::Float16::Narrow(value * scale.inverse)
                           : kernels::BFloat16::Narrow(value * scale.inverse));
    }
  }
  RETURN_IF_ERROR(copier.Copy(piece.data, halves.data(), 2 * halves.size()));
  RETURN_IF_ERROR(copier.Copy(piece.scales, scales.data(), 4 * scales.size()));
  return copier.Wait();
}

absl::Status UnpackCompact(const Piece& piece, uint64_t first,
                           std::span<char> into, Copier& copier) {
  const uint64_t end = first + into.size() / 4;
  const uint64_t start = first / kCompactGroup * kCompactGroup;
  ASSIGN_OR_RETURN(auto codes,
                   Download<uint8_t>(piece.data, start, end, 1, copier));
  ASSIGN_OR_RETURN(auto scales, Download<float>(piece.scales, start, end,
                                                kCompactGroup, copier));
  const kernels::Column column = {
      .data = codes.data(), .scales = scales.data(), .compact = true};
  std::array<float, kCompactGroup> values;
  for (uint64_t at = start; at < end; at += kCompactGroup) {
    const auto size =
        static_cast<uint32_t>(std::min<uint64_t>(kCompactGroup, end - at));
    kernels::cpu::Load(column, {at - start, size}, values.data(),
                       SignOf(piece));
    const uint64_t from = std::max(at, first);
    std::memcpy(into.data() + 4 * (from - first), values.data() + (from - at),
                4 * (at + size - from));
  }
  return absl::OkStatus();
}

absl::Status PackCompact(std::string_view bytes, const Piece& piece,
                         Copier& copier) {
  std::vector<uint8_t> codes(bytes.size() / 4);
  std::vector<float> scales((codes.size() + kCompactGroup - 1) / kCompactGroup);
  const kernels::Column column = {
      .data = codes.data(), .scales = scales.data(), .compact = true};
  std::array<float, kCompactGroup> values;
  for (uint64_t at = 0; at < codes.size(); at += kCompactGroup) {
    const auto size =
        static_cast<uint32_t>(bytes.copy(reinterpret_cast<char*>(values.data()),
                                         sizeof(values), 4 * at) /
                              4);
    kernels::cpu::Store(column, {at, size}, values.data(), SignOf(piece));
  }
  RETURN_IF_ERROR(copier.Copy(piece.data, codes.data(), codes.size()));
  RETURN_IF_ERROR(copier.Copy(piece.scales, scales.data(), 4 * scales.size()));
  return copier.Wait();
}

}  // namespace

Piece Piece::Of(const TensorSpec& spec, void* data) {
  auto [name, stored] = StoredAs(spec);
  return {.name = std::move(name),
          .whole = stored,
          .bytes = stored.bytes,
          .data = static_cast<char*>(data)};
}

absl::Status Unpack(const Piece& piece, uint64_t at, std::span<char> into,
                    Copier& copier) {
  at += piece.skipped;
  if (piece.form == Form::kScaled) {
    return (IsCompact(piece) ? UnpackCompact : UnpackScaled)(piece, at / 4,
                                                             into, copier);
  }
  if (piece.form == Form::kPlain) {
    RETURN_IF_ERROR(copier.Copy(into.data(), piece.data + at, into.size()));
    return copier.Wait();
  }
  ASSIGN_OR_RETURN(
      const auto bits,
      Download<uint8_t>(piece.data, at, at + into.size(), 8, copier));
  for (uint64_t i = 0; i < into.size(); ++i) {
    const uint64_t bit = at % 8 + i;
    into[i] = static_cast<char>((bits[bit / 8] >> (bit % 8)) & 1);
  }
  return absl::OkStatus();
}

absl::Status Pack(std::string_view bytes, const Piece& piece, Copier& copier) {
  if (piece.form == Form::kScaled) {
    return (IsCompact(piece) ? PackCompact : PackScaled)(bytes, piece, copier);
  }
  std::vector<uint8_t> bits((bytes.size() + 7) / 8);
  for (uint64_t i = 0; i < bytes.size(); ++i) {
    bits[i / 8] |= (bytes[i] != 0 ? 1 : 0) << (i % 8);
  }
  RETURN_IF_ERROR(copier.Copy(piece.data, bits.data(), bits.size()));
  return copier.Wait();
}

}  // namespace gpumemd::snapshot
