// Work that is written once for CPU and GPU. A job is `count` calls of its
// operator(), which may run in any order or at once.
//
// In a packed mask, bit i % 8 of byte i / 8 is set if element i is kept. A
// `fault` may be null; it is set to 1 on bad data, and is otherwise untouched.

#ifndef GPUMEMD_KERNELS_SPARSITY_JOBS_H_
#define GPUMEMD_KERNELS_SPARSITY_JOBS_H_

#include <cmath>
#include <cstdint>
#include <variant>

#include "kernels/float_type.h"
#include "kernels/sparsity/patterns.h"

namespace gpumemd::kernels::sparsity {

GPUMEMD_PORTABLE void SetBits(uint32_t* word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  atomicOr(word, bits);
#else
  __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

GPUMEMD_PORTABLE void Raise(uint32_t* fault) {
  if (fault != nullptr) SetBits(fault, 1);
}

GPUMEMD_PORTABLE float LoadFloat(const void* data, FloatType type, uint64_t i) {
  float value = 0;
  WithFormat(type, [&]<typename Format>(Format) {
    value =
        Format::Widen(static_cast<const typename Format::Storage*>(data)[i]);
  });
  return value;
}

GPUMEMD_PORTABLE uint32_t LoadMagnitude(const void* data, FloatType type,
                                        uint64_t i) {
  return BitCast<uint32_t>(LoadFloat(data, type, i)) & 0x7fffffffU;
}

// Calls `body` with a zero of the unsigned type that has `bytes` bytes.
template <typename Body>
GPUMEMD_PORTABLE void WithWidth(uint32_t bytes, Body&& body) {
  if (bytes == 2) {
    body(uint16_t{0});
  } else if (bytes == 4) {
    body(uint32_t{0});
  } else {
    body(uint64_t{0});
  }
}

// One call for each group of four, or each 4x4 block. The mask starts as zeros.
struct MaskJob {
  uint64_t count;
  const void* weight;
  FloatType type;
  Pattern pattern;
  uint64_t size;
  uint64_t channel_stride;
  uint64_t row_stride;
  uint32_t* mask;
  uint32_t* fault;

  // Makes room in an index for three more elements, `stride` apart.
  static GPUMEMD_PORTABLE uint64_t Spread(uint64_t index, uint64_t stride) {
    return index + index / stride * stride * 3;
  }

  GPUMEMD_PORTABLE void operator()(uint64_t index) const {
    const int elements = pattern == Pattern::k1d ? 4 : 16;
    const uint64_t inner = Smaller(channel_stride, row_stride);
    const uint64_t outer = Larger(channel_stride, row_stride);
    const uint64_t first = elements == 4 ? Spread(index, channel_stride)
                                         : Spread(Spread(index, inner), outer);
    const auto place = [&](uint64_t i) {
      return first + i % 4 * channel_stride + i / 4 * row_stride;
    };
    uint32_t magnitudes[16];
    for (int i = 0; i < elements; ++i) {
      magnitudes[i] = LoadMagnitude(weight, type, place(i));
      if (magnitudes[i] >= kInfinity) Raise(fault);
    }
    const uint32_t kept = pattern == Pattern::k1d ? Keep1d(magnitudes)
                          : pattern == Pattern::k2dBest
                              ? Keep2dBest(magnitudes)
                              : Keep2dGreedy(magnitudes);
    for (int i = 0; i < elements; ++i) {
      if ((kept >> i & 1U) == 0) continue;
      SetBits(mask + place(i) / 32, 1U << place(i) % 32);
    }
  }
};

// One call for each byte of the mask.
struct PackJob {
  uint64_t count;
  const uint8_t* flags;
  uint64_t size;
  uint8_t* mask;

  GPUMEMD_PORTABLE void operator()(uint64_t byte) const {
    uint32_t bits = 0;
    for (uint32_t bit = 0; bit < 8 && byte * 8 + bit < size; ++bit) {
      bits |= (flags[byte * 8 + bit] != 0 ? 1U : 0U) << bit;
    }
    mask[byte] = static_cast<uint8_t>(bits);
  }
};

// One call for each element.
struct UnpackJob {
  uint64_t count;
  const uint8_t* mask;
  uint8_t* flags;

  GPUMEMD_PORTABLE void operator()(uint64_t i) const {
    flags[i] = mask[i / 8] >> i % 8 & 1U;
  }
};

// A tensor of which ZeroPruned clears the elements that its mask drops.
struct Masked {
  void* data;
  const uint8_t* mask;
  uint64_t size;
  uint32_t element_bytes;
};

GPUMEMD_PORTABLE void ZeroPruned(const Masked& tensor, uint64_t byte) {
  const uint32_t bits = tensor.mask[byte];
  const auto count = Smaller<uint64_t>(8, tensor.size - byte * 8);
  WithWidth(tensor.element_bytes, [&]<typename Word>(Word) {
    Word* data = static_cast<Word*>(tensor.data) + byte * 8;
    for (uint32_t i = 0; i < count; ++i) {
      data[i] &= static_cast<Word>(Word{0} - (bits >> i & 1U));
    }
  });
}

// One call for each byte of metadata, which describes two groups.
struct CompressJob {
  uint64_t count;
  const void* dense;
  FloatType type;
  void* values;
  uint8_t* metadata;
  uint32_t* fault;

  GPUMEMD_PORTABLE void operator()(uint64_t byte) const {
    uint32_t places = 0;
    for (uint32_t half = 0; half < 2; ++half) {
      const uint64_t group = byte * 2 + half;
      uint32_t magnitudes[4];
      for (int i = 0; i < 4; ++i) {
        magnitudes[i] = LoadMagnitude(dense, type, group * 4 + i);
      }
      const uint32_t kept = Keep1d(magnitudes);
      uint32_t taken = 0;
      for (uint32_t i = 0; i < 4; ++i) {
        if ((kept >> i & 1U) == 0) {
          if (magnitudes[i] != 0) Raise(fault);
          continue;
        }
        WithWidth(SizeOf(type), [&]<typename Word>(Word) {
          static_cast<Word*>(values)[group * 2 + taken] =
              static_cast<const Word*>(dense)[group * 4 + i];
        });
        places |= i << (4 * half + 2 * taken++);
      }
    }
    metadata[byte] = static_cast<uint8_t>(places);
  }
};

// One call for each group.
struct DecompressJob {
  uint64_t count;
  const void* values;
  const uint8_t* metadata;
  FloatType type;
  void* dense;
  uint32_t* fault;

  GPUMEMD_PORTABLE void operator()(uint64_t group) const {
    const uint32_t places = metadata[group / 2] >> group % 2 * 4;
    const uint32_t first = places & 3U, second = places >> 2 & 3U;
    if (first >= second) Raise(fault);
    WithWidth(SizeOf(type), [&]<typename Word>(Word zero) {
      const Word* pair = static_cast<const Word*>(values) + group * 2;
      for (uint32_t i = 0; i < 4; ++i) {
        static_cast<Word*>(dense)[group * 4 + i] = i == first    ? pair[0]
                                                   : i == second ? pair[1]
                                                                 : zero;
      }
    });
  }
};

// One call for each row.
struct QuantizeJob {
  uint64_t count;
  const void* values;
  FloatType type;
  uint64_t columns;
  int8_t* quantized;
  float* scales;
  uint32_t* fault;

  GPUMEMD_PORTABLE void operator()(uint64_t row) const {
    const uint64_t first = row * columns;
    uint32_t largest = 0;
    for (uint64_t i = first; i < first + columns; ++i) {
      largest = Larger(largest, LoadMagnitude(values, type, i));
    }
    if (largest >= kInfinity) {
      Raise(fault);
      largest = 0;
    }
    const float scale = scales[row] = BitCast<float>(largest) / 127;
    for (uint64_t i = first; i < first + columns; ++i) {
      const float steps = scale > 0 ? LoadFloat(values, type, i) / scale : 0;
      quantized[i] =
          static_cast<int8_t>(Larger(-127.F, Smaller(127.F, rintf(steps))));
    }
  }
};

// One call for each element.
struct DequantizeJob {
  uint64_t count;
  const int8_t* quantized;
  const float* scales;
  uint64_t columns;
  FloatType type;
  void* values;

  GPUMEMD_PORTABLE void operator()(uint64_t i) const {
    const float value = static_cast<float>(quantized[i]) * scales[i / columns];
    WithFormat(type, [&]<typename Format>(Format) {
      static_cast<typename Format::Storage*>(values)[i] = Format::Narrow(value);
    });
  }
};

using Job = std::variant<PackJob, UnpackJob, CompressJob, DecompressJob,
                         QuantizeJob, DequantizeJob>;

}  // namespace gpumemd::kernels::sparsity

#endif  // GPUMEMD_KERNELS_SPARSITY_JOBS_H_
