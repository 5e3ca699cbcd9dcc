#ifndef GPUMEMD_PLATFORM_STEP_HEAP_H_
#define GPUMEMD_PLATFORM_STEP_HEAP_H_

#include <memory_resource>

namespace gpumemd {

// Memory for the arrays that each training step makes anew. Free it on the
// thread that took it, which keeps it for the next step.
//
// A malloc of a kilobyte or more has glibc merge all the small blocks that
// backward has freed. With thousands of tensors, that takes a millisecond.
inline std::pmr::memory_resource* StepHeap() {
  thread_local std::pmr::unsynchronized_pool_resource pool(
      {.max_blocks_per_chunk = 4, .largest_required_pool_block = 1 << 22});
  return &pool;
}

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_STEP_HEAP_H_
