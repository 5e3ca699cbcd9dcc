// Uses the kernels with no daemon.

#include "kernels/kernels.h"

#include <cstdint>
#include <iostream>

int main() {
  uint64_t word = 0;
  const auto kernels = gpumemd::kernels::MakeCpuKernels();
  if (!kernels->StoreWord(&word, 42, nullptr).ok()) return 1;
  std::cout << word << "\n";
#if GPUMEMD_HAS_CUDA
  std::cout << "GPU: " << gpumemd::kernels::MakeCudaKernels(0).status() << "\n";
#endif
}
