// The part of cuSPARSELt's ABI that the sparse Linear uses. It is declared here
// because the library is optional, and the CUDA toolkit lacks its header.

#ifndef GPUMEMD_CLIENT_WORKER_SPARSITY_CUSPARSELT_H_
#define GPUMEMD_CLIENT_WORKER_SPARSITY_CUSPARSELT_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"

namespace gpumemd::sparsity::internal {

struct Cusparselt {
  // Room for any of its structures: 512 bytes in 0.8, and 11 KiB before.
  struct alignas(16) Opaque {
    uint8_t bytes[16 << 10];
  };

  static constexpr int kColumnMajor = 1;
  static constexpr int kAsIs = 0, kTransposed = 1;
  static constexpr int kHalfSparse = 0;
  static constexpr int kCompute32F = 2;
  static constexpr int kBiasPointer = 8;
  static constexpr int kDefaultAlgorithms = 0;
  static constexpr int kAlgorithm = 0, kAlgorithmCount = 1;

  // The process's own copy if it has one, as PyTorch does.
  static absl::StatusOr<const Cusparselt*> Load();

  // `action` completes "cuSPARSELt failed to ...".
  static absl::Status Check(int code, std::string_view action);

  int (*init)(Opaque* handle);
  int (*dense_init)(const Opaque* handle, Opaque* matrix, int64_t rows,
                    int64_t columns, int64_t leading, uint32_t alignment,
                    int type, int order);
  int (*structured_init)(const Opaque* handle, Opaque* matrix, int64_t rows,
                         int64_t columns, int64_t leading, uint32_t alignment,
                         int type, int order, int sparsity);
  int (*matrix_destroy)(const Opaque* matrix);
  int (*product_init)(const Opaque* handle, Opaque* product, int operation_a,
                      int operation_b, const Opaque* a, const Opaque* b,
                      const Opaque* c, const Opaque* d, int compute);
  int (*product_set)(const Opaque* handle, Opaque* product, int attribute,
                     const void* value, size_t bytes);
  int (*selection_init)(const Opaque* handle, Opaque* selection,
                        const Opaque* product, int algorithms);
  int (*selection_set)(const Opaque* handle, Opaque* selection, int attribute,
                       const void* value, size_t bytes);
  int (*selection_get)(const Opaque* handle, const Opaque* selection,
                       int attribute, void* value, size_t bytes);
  int (*selection_destroy)(const Opaque* selection);
  int (*plan_init)(const Opaque* handle, Opaque* plan, const Opaque* product,
                   const Opaque* selection);
  int (*plan_destroy)(const Opaque* plan);
  int (*workspace_size)(const Opaque* handle, const Opaque* plan,
                        size_t* bytes);
  int (*multiply)(const Opaque* handle, const Opaque* plan, const void* alpha,
                  const void* a, const void* b, const void* beta, const void* c,
                  void* d, void* workspace, Stream* streams, int32_t count);
  int (*compressed_size)(const Opaque* handle, const Opaque* matrix,
                         size_t* bytes, size_t* scratch_bytes);
  int (*compress)(const Opaque* handle, const Opaque* matrix, int is_a,
                  int operation, const void* dense, void* compressed,
                  void* scratch, Stream stream);
};

}  // namespace gpumemd::sparsity::internal

#endif  // GPUMEMD_CLIENT_WORKER_SPARSITY_CUSPARSELT_H_
