// The floating-point formats of weights and gradients, for CPU and GPU code.

#ifndef GPUMEMD_KERNELS_FLOAT_TYPE_H_
#define GPUMEMD_KERNELS_FLOAT_TYPE_H_

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define GPUMEMD_PORTABLE __host__ __device__ __forceinline__
#else
#define GPUMEMD_PORTABLE inline __attribute__((always_inline))
#endif

namespace gpumemd::kernels {

enum class FloatType : uint8_t { kFloat32, kFloat16, kBFloat16 };

GPUMEMD_PORTABLE uint32_t SizeOf(FloatType type) {
  return type == FloatType::kFloat32 ? 4 : 2;
}

template <typename To, typename From>
GPUMEMD_PORTABLE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Each format has its storage type, an exact Widen, and a Narrow that rounds
// to nearest even.
struct Float32 {
  using Storage = float;
  static GPUMEMD_PORTABLE float Widen(float value) { return value; }
  static GPUMEMD_PORTABLE float Narrow(float value) { return value; }
};

struct Float16 {
  using Storage = uint16_t;
#ifdef __CUDACC__
  static GPUMEMD_PORTABLE float Widen(uint16_t bits) {
    return __half2float(__ushort_as_half(bits));
  }
  static GPUMEMD_PORTABLE uint16_t Narrow(float value) {
    return __half_as_ushort(__float2half_rn(value));
  }
#else
  static GPUMEMD_PORTABLE float Widen(uint16_t bits) {
    return static_cast<float>(BitCast<_Float16>(bits));
  }
  static GPUMEMD_PORTABLE uint16_t Narrow(float value) {
    return BitCast<uint16_t>(static_cast<_Float16>(value));
  }
#endif
};

struct BFloat16 {
  using Storage = uint16_t;
  static GPUMEMD_PORTABLE float Widen(uint16_t bits) {
    return BitCast<float>(uint32_t{bits} << 16);
  }
  static GPUMEMD_PORTABLE uint16_t Narrow(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    const uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    return is_nan ? 0x7fc0 : static_cast<uint16_t>(rounded >> 16);
  }
};

// Calls `body` with the format that `type` names.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
GPUMEMD_PORTABLE void WithFormat(FloatType type, Body&& body) {
  if (type == FloatType::kFloat32) {
    body(Float32{});
  } else if (type == FloatType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

// The same, where `type` is known to have 16 bits.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
GPUMEMD_PORTABLE void WithHalfFormat(FloatType type, Body&& body) {
  if (type == FloatType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

}  // namespace gpumemd::kernels

#endif  // GPUMEMD_KERNELS_FLOAT_TYPE_H_
