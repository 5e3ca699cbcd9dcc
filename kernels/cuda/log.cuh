// A thread block's accesses to its redo log.

#ifndef GPUMEMD_KERNELS_CUDA_LOG_CUH_
#define GPUMEMD_KERNELS_CUDA_LOG_CUH_

#include <cstdint>

#include "kernels/cuda/task.cuh"
#include "kernels/step.h"

namespace gpumemd::kernels::cuda {

// Asks L2 to keep the line, so that the log costs no device-memory traffic.
__device__ __forceinline__ void StoreInLog(float* address, Quad<float> quad) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
               :
               : "l"(address), "f"(quad.values[0]), "f"(quad.values[1]),
                 "f"(quad.values[2]), "f"(quad.values[3]), "l"(policy)
               : "memory");
#else
  StoreQuad<false>(address, quad);
#endif
}

template <typename Pass>
__device__ __forceinline__ void WriteLog(LogSlot& slot, const NewValues& next) {
  StoreInLog(slot.weight + QuadStart(), next.weight);
  if constexpr (Pass::kHasFirstMoment) {
    StoreInLog(slot.first_moment + QuadStart(), next.first_moment);
  }
  if constexpr (Pass::kHasSecondMoment) {
    StoreInLog(slot.second_moment + QuadStart(), next.second_moment);
  }
}

// Gives the log's share of L2 back to the kernels that follow.
__device__ __forceinline__ void UnpinLog([[maybe_unused]] LogWriter& writer) {
#if __CUDA_ARCH__ >= 800
  constexpr uint32_t kLine = 128;
  for (uint32_t at = threadIdx.x * kLine; at < sizeof(writer.slots);
       at += kUpdateThreads * kLine) {
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;"
                 :
                 : "l"(reinterpret_cast<char*>(writer.slots) + at));
  }
#endif
}

// Called by one thread between two barriers: the release orders the block's
// earlier stores before the cursor, and the acquire its later ones after it.
// It costs one fence, where a store between two __threadfence() costs two.
__device__ __forceinline__ void MoveCursor(LogWriter& writer, uint64_t cursor) {
  [[maybe_unused]] uint64_t previous;
  asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %2;"
               : "=l"(previous)
               : "l"(&writer.cursor), "l"(cursor)
               : "memory");
}

}  // namespace gpumemd::kernels::cuda

#endif  // GPUMEMD_KERNELS_CUDA_LOG_CUH_
