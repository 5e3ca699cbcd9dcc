#include "kernels/cpu/columns.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/compact_columns.h"

namespace gpumemd::kernels::cpu {
namespace {

uint16_t* HalvesOf(const Column& column, Extent extent) {
  return static_cast<uint16_t*>(column.data) + extent.start;
}

GPUMEMD_WIDEST_VECTORS void Widen(const uint16_t* halves, FloatType type,
                                  uint32_t size, float scale, float* values) {
  if (type == FloatType::kBFloat16) {
    for (uint32_t i = 0; i < size; ++i) {
      values[i] = BFloat16::Widen(halves[i]) * scale;
    }
  } else {
    for (uint32_t i = 0; i < size; ++i) {
      values[i] = Float16::Widen(halves[i]) * scale;
    }
  }
}

GPUMEMD_WIDEST_VECTORS void Narrow(const float* values, FloatType type,
                                   uint32_t size, float scale,
                                   uint16_t* halves) {
  if (type == FloatType::kBFloat16) {
    for (uint32_t i = 0; i < size; ++i) {
      halves[i] = BFloat16::Narrow(values[i] * scale);
    }
  } else {
    for (uint32_t i = 0; i < size; ++i) {
      halves[i] = Float16::Narrow(values[i] * scale);
    }
  }
}

GPUMEMD_WIDEST_VECTORS void Follow(const uint16_t* weights, FloatType type,
                                   uint32_t size, float* masters) {
  if (type == FloatType::kBFloat16) {
    for (uint32_t i = 0; i < size; ++i) {
      masters[i] =
          FollowWeight<BFloat16>(masters[i], BFloat16::Widen(weights[i]));
    }
  } else {
    for (uint32_t i = 0; i < size; ++i) {
      masters[i] =
          FollowWeight<Float16>(masters[i], Float16::Widen(weights[i]));
    }
  }
}

GPUMEMD_WIDEST_VECTORS void KeepMasked(const uint8_t* mask, uint32_t size,
                                       float* values) {
  for (uint32_t start = 0; start < size; start += 32) {
    const uint32_t count = std::min(32U, size - start);
    uint32_t bits = 0;
    for (uint32_t byte = 0; byte * 8 < count; ++byte) {
      bits |= uint32_t{mask[start / 8 + byte]} << (8 * byte);
    }
    float* word = values + start;
#pragma omp simd
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t keep = 0U - ((bits >> i) & 1U);
      word[i] = BitCast<float>(BitCast<uint32_t>(word[i]) & keep);
    }
  }
}

}  // namespace

float* Load(const Column& column, Extent extent, float* buffer, Sign sign) {
  if (column.data == nullptr) {
    std::fill_n(buffer, extent.size, 0.0F);
  } else if (column.compact) {
    LoadCodes(column, extent, sign, buffer);
  } else if (column.type == FloatType::kFloat32) {
    return HomeOf(column, extent, buffer);
  } else if (column.scales == nullptr) {
    Widen(HalvesOf(column, extent), column.type, extent.size, 1, buffer);
  } else {
    for (uint32_t at = 0; at < extent.size; at += kScaleBlock) {
      Widen(HalvesOf(column, extent) + at, column.type,
            std::min(kScaleBlock, extent.size - at),
            column.scales[(extent.start + at) / kScaleBlock], buffer + at);
    }
  }
  return buffer;
}

void Store(const Column& column, Extent extent, const float* values, Sign sign,
           Rounding rounding) {
  if (column.data == nullptr) return;
  if (column.compact) {
    StoreCodes(column, extent, sign, values, rounding);
  } else if (column.type == FloatType::kFloat32) {
    float* home = HomeOf(column, extent, nullptr);
    if (home != values) std::copy_n(values, extent.size, home);
  } else if (column.scales == nullptr) {
    Narrow(values, column.type, extent.size, 1, HalvesOf(column, extent));
  } else {
    for (uint32_t at = 0; at < extent.size; at += kScaleBlock) {
      const uint32_t count = std::min(kScaleBlock, extent.size - at);
      uint32_t largest = 0;
      for (uint32_t i = 0; i < count; ++i) {
        largest = std::max(largest, MagnitudeBits(values[at + i]));
      }
      const BlockScale block = ScaleFor(largest);
      column.scales[(extent.start + at) / kScaleBlock] = block.scale;
      Narrow(values + at, column.type, count, block.inverse,
             HalvesOf(column, extent) + at);
    }
  }
}

float* LoadWeights(const TensorEntry& tensor, Extent extent, float* buffer) {
  if (tensor.master_kind == Master::kNone) {
    return Load(tensor.weight, extent, buffer);
  }
  if (tensor.master_kind == Master::kLeading) {
    return Load(tensor.master, extent, buffer);
  }
  const uint16_t* weights = HalvesOf(tensor.weight, extent);
  if (tensor.master_kind == Master::kFollowing) {
    // In the buffer, since LAMB's first pass must not change the master.
    std::copy_n(HomeOf(tensor.master, extent, nullptr), extent.size, buffer);
    Follow(weights, tensor.weight.type, extent.size, buffer);
    return buffer;
  }
  if (tensor.master.compact) {
    LoadShortHalves(tensor, extent, buffer);
    return buffer;
  }
  const uint16_t* remainders = HalvesOf(tensor.master, extent);
  for (uint32_t i = 0; i < extent.size; ++i) {
    buffer[i] = Join({weights[i], remainders[i]});
  }
  return buffer;
}

void StoreWeights(const TensorEntry& tensor, Extent extent, const float* values,
                  Rounding rounding) {
  if (tensor.master_kind != Master::kRemainder) {
    Store(tensor.master, extent, values);
    return Store(tensor.weight, extent, values);
  }
  if (tensor.master.compact)
    return StoreShortHalves(tensor, extent, values, rounding);
  uint16_t* weights = HalvesOf(tensor.weight, extent);
  uint16_t* remainders = HalvesOf(tensor.master, extent);
  for (uint32_t i = 0; i < extent.size; ++i) {
    const Halves halves = Split(values[i]);
    weights[i] = halves.weight;
    remainders[i] = halves.remainder;
  }
}

void ZeroDropped(const uint8_t* mask, uint32_t size, float* values) {
  KeepMasked(mask, size, values);
}

}  // namespace gpumemd::kernels::cpu
