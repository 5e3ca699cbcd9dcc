#include <unistd.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "client/worker/optimizer/muon/matrix_math.h"
#include "kernels/cuda/runtime.h"
#include "platform/shared_library.h"
#include "platform/status_macros.h"

namespace gpumemd::muon {
namespace {

using kernels::cuda::DeviceScope;
using kernels::matrix::Normalization;

// The part of cuBLAS's ABI that is used here. It is declared here so that a
// build needs no more of the toolkit than the compiler.
struct Cublas {
  static constexpr int kFloat16 = 2;
  static constexpr int kCompute32F = 68;
  static constexpr int kDefaultAlgorithm = -1;
  static constexpr int kFullPrecisionReductions = 16;

  std::string name;
  int (*create)(void** handle);
  int (*destroy)(void* handle);
  const char* (*status_name)(int status);
  int (*set_stream)(void* handle, Stream stream);
  int (*set_workspace)(void* handle, void* workspace, size_t bytes);
  int (*set_math_mode)(void* handle, int mode);
  int (*multiply_strided)(void* handle, int transpose_a, int transpose_b,
                          int rows, int columns, int depth, const float* alpha,
                          const void* a, int type_a, int leading_a,
                          int64_t stride_a, const void* b, int type_b,
                          int leading_b, int64_t stride_b, const float* beta,
                          void* c, int type_c, int leading_c, int64_t stride_c,
                          int count, int compute, int algorithm);
  int (*multiply_listed)(void* handle, int transpose_a, int transpose_b,
                         int rows, int columns, int depth, const float* alpha,
                         void* const* a, int type_a, int leading_a,
                         void* const* b, int type_b, int leading_b,
                         const float* beta, void* const* c, int type_c,
                         int leading_c, int count, int compute, int algorithm);
};

absl::StatusOr<Cublas> OpenCublas() {
  ASSIGN_OR_RETURN(
      SharedLibrary library,
      SharedLibrary::Open({.product = "cuBLAS",
                           .remedy = "install it (nvidia-cublas from PyPI)",
                           .variable = "GPUMEMD_CUBLAS_LIBRARY",
                           .names = {"libcublas.so.13", "libcublas.so.12"},
                           .probe = "cublasGemmBatchedEx"}));
  Cublas api = {.name = library.name()};
  RETURN_IF_ERROR(library.Find("cublasCreate_v2", api.create));
  RETURN_IF_ERROR(library.Find("cublasDestroy_v2", api.destroy));
  RETURN_IF_ERROR(library.Find("cublasGetStatusName", api.status_name));
  RETURN_IF_ERROR(library.Find("cublasSetStream_v2", api.set_stream));
  RETURN_IF_ERROR(library.Find("cublasSetWorkspace_v2", api.set_workspace));
  RETURN_IF_ERROR(library.Find("cublasSetMathMode", api.set_math_mode));
  RETURN_IF_ERROR(
      library.Find("cublasGemmStridedBatchedEx", api.multiply_strided));
  RETURN_IF_ERROR(library.Find("cublasGemmBatchedEx", api.multiply_listed));
  return api;
}

// The scratch has cuBLAS's workspace, and then the norms' parts or the lists of
// a product's blocks.
constexpr uint64_t kWorkspaceBytes = 32 << 20;
constexpr uint64_t kListBytes =
    uint64_t{MatrixMath::kMaxBatch} * Normalization::kParts * sizeof(double);
constexpr uint64_t kMostBlocks = kListBytes / (3 * sizeof(void*));

// The side of the blocks in which a symmetric product is made, so that those
// above the diagonal can be left out. 0 if that would not pay for the
// mirroring. The limits were measured on an H100.
uint32_t BlockSide(const Product& product) {
  const uint64_t side = product.result.rows;
  const uint64_t depth = product.left.columns();
  const uint64_t count = product.result.count;
  if (side < 768 || depth < 1024 || side * side * depth * count < 1ULL << 33) {
    return 0;
  }
  const auto blocks = [&](uint64_t block) {
    return side / block * (side / block + 1) / 2 * count;
  };
  // Large blocks share more of their loads, but a few of them fill the SMs
  // unevenly.
  for (uint32_t block = blocks(256) < 160 ? 128 : 256; block <= side / 2;
       block += 64) {
    if (side % block == 0 && blocks(block) <= kMostBlocks) return block;
  }
  return 0;
}

// Whether MultiplyOnHopper can make the product, and gains by it. It gives each
// tile to one multiprocessor, where cuBLAS would share out a few deep ones.
[[maybe_unused]] bool SuitsHopper(const Product& product,
                                  uint32_t multiprocessors) {
  if (multiprocessors == 0 || product.left.matrices.leading % 8 != 0)
    return false;
  constexpr uint64_t kSide = kernels::matrix::kHopperTileSide;
  const uint64_t across = (product.result.rows + kSide - 1) / kSide;
  const uint64_t tiles = across * (across + 1) / 2 * product.result.count;
  return tiles >= multiprocessors / 3 || product.left.columns() <= 1024;
}

class CudaMatrixMath final : public MatrixMath {
 public:
  CudaMatrixMath(int ordinal, const Cublas& api)
      : ordinal_(ordinal), api_(api) {}
  ~CudaMatrixMath() override {
    // A forked child must not call CUDA.
    if (handle_ == nullptr || getpid() != process_) return;
    const DeviceScope scope(ordinal_);
    api_.destroy(handle_);
  }
  CudaMatrixMath(const CudaMatrixMath&) = delete;
  CudaMatrixMath& operator=(const CudaMatrixMath&) = delete;

  absl::Status Start() {
    if constexpr (GPUMEMD_HAS_CUTLASS) {
      cudaDeviceProp gpu = {};
      RETURN_IF_ERROR(kernels::cuda::ToStatus(
          cudaGetDeviceProperties(&gpu, ordinal_), "describe the GPU"));
      if (gpu.major == 9) hopper_multiprocessors_ = gpu.multiProcessorCount;
    }
    RETURN_IF_ERROR(Call("start", api_.create, &handle_));
    return Call("set its precision", api_.set_math_mode, handle_,
                Cublas::kFullPrecisionReductions);
  }

  std::string name() const override {
    return hopper_multiprocessors_ > 0 ? api_.name + " and CUTLASS" : api_.name;
  }
  kernels::FloatType input_type() const override {
    return kernels::FloatType::kBFloat16;
  }
  // The iteration on the Gram matrix needs the three bits that bfloat16 lacks.
  kernels::FloatType type() const override {
    return kernels::FloatType::kFloat16;
  }
  uint64_t scratch_bytes() const override {
    return kWorkspaceBytes + kListBytes;
  }

  absl::Status Use(char* scratch, Stream stream) override {
    stream_ = stream;
    lists_ = scratch + kWorkspaceBytes;
    RETURN_IF_ERROR(Call("use the stream", api_.set_stream, handle_, stream));
    return Call("take its workspace", api_.set_workspace, handle_, scratch,
                kWorkspaceBytes);
  }

  absl::Status Normalize(Normalization job) override {
    job.scratch = static_cast<double*>(lists_);
    return kernels::matrix::Normalize(ordinal_, job, stream_);
  }

  absl::Status Mirror(const kernels::matrix::Mirroring& job) override {
    return kernels::matrix::Mirror(ordinal_, job, stream_);
  }

  // Read as column-major, each matrix is its transpose, so the factors swap.
  absl::Status Multiply(const Product& product) override {
    const auto& [result, left, right, scale] = product;
    const Batch& a = right.matrices;
    const Batch& b = left.matrices;
    return Call("multiply matrices", api_.multiply_strided, handle_,
                right.transposed, left.transposed, result.columns, result.rows,
                left.columns(), &scale, a.data, Cublas::kFloat16, a.leading,
                a.stride, b.data, Cublas::kFloat16, b.leading, b.stride, &kZero,
                result.data, Cublas::kFloat16, result.leading, result.stride,
                result.count, Cublas::kCompute32F, Cublas::kDefaultAlgorithm);
  }

  absl::Status MultiplySymmetric(const Product& product, Terms terms) override {
    if constexpr (GPUMEMD_HAS_CUTLASS) {
      if (SuitsHopper(product, hopper_multiprocessors_)) {
        const auto& [result, left, right, scale] = product;
        backwards_ = !backwards_;
        return kernels::matrix::MultiplyOnHopper(
            ordinal_,
            {{result, terms.addend, terms.factor, terms.diagonal},
             left.matrices,
             right.matrices,
             left.transposed,
             scale,
             backwards_},
            hopper_multiprocessors_, stream_);
      }
    }
    return MatrixMath::MultiplySymmetric(product, terms);
  }

  absl::StatusOr<bool> MultiplyLower(const Product& product) override {
    const uint32_t block = BlockSide(product);
    if (block == 0) {
      RETURN_IF_ERROR(Multiply(product));
      return false;
    }
    const auto& [result, left, right, scale] = product;
    const auto operand = [block](const Batch& batch, uint64_t row_step,
                                 uint64_t column_step) {
      constexpr uint64_t kBytes = sizeof(uint16_t);
      return kernels::matrix::TriangleOperand{batch.data, batch.stride * kBytes,
                                              row_step * block * kBytes,
                                              column_step * block * kBytes};
    };
    const uint32_t across = result.rows / block;
    const size_t blocks = size_t{across} * (across + 1) / 2 * result.count;
    auto* lists = static_cast<void**>(lists_);
    RETURN_IF_ERROR(kernels::matrix::ListTriangle(
        ordinal_,
        {{operand(right.matrices, 0, right.column_step()),
          operand(left.matrices, left.row_step(), 0),
          operand(result, result.leading, 1)},
         result.count,
         across,
         lists},
        stream_));
    RETURN_IF_ERROR(
        Call("multiply blocks", api_.multiply_listed, handle_, right.transposed,
             left.transposed, block, block, left.columns(), &scale, lists,
             Cublas::kFloat16, right.matrices.leading, lists + blocks,
             Cublas::kFloat16, left.matrices.leading, &kZero,
             lists + 2 * blocks, Cublas::kFloat16, result.leading, blocks,
             Cublas::kCompute32F, Cublas::kDefaultAlgorithm));
    return true;
  }

 private:
  static constexpr float kZero = 0;

  // `action` completes "cuBLAS failed to ...".
  template <typename... Parameters, typename... Arguments>
  absl::Status Call(std::string_view action, int (*function)(Parameters...),
                    Arguments... arguments) const {
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(kernels::cuda::ToStatus(scope.error(), "use the GPU"));
    const int code = function(static_cast<Parameters>(arguments)...);
    if (code == 0) return absl::OkStatus();
    constexpr int kAllocationFailed = 3;
    const std::string cause =
        absl::StrFormat("cuBLAS failed to %s (%s)", std::string(action),
                        api_.status_name(code));
    return code == kAllocationFailed
               ? absl::ResourceExhaustedError(cause + "; free some GPU memory")
               : absl::InternalError(
                     cause +
                     "; set CUBLAS_LOGINFO_DBG=1 and "
                     "CUBLAS_LOGDEST_DBG=stderr to see the call");
  }

  int ordinal_;
  const Cublas& api_;
  uint32_t hopper_multiprocessors_ = 0;  // 0 on any other GPU.
  bool backwards_ = false;
  pid_t process_ = getpid();
  void* handle_ = nullptr;
  Stream stream_ = nullptr;
  void* lists_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MatrixMath>> MakeCudaMatrixMath(int ordinal) {
  static const auto* const api = new absl::StatusOr<Cublas>(OpenCublas());
  RETURN_IF_ERROR(api->status());
  auto math = std::make_unique<CudaMatrixMath>(ordinal, **api);
  RETURN_IF_ERROR(math->Start());
  return std::unique_ptr<MatrixMath>(std::move(math));
}

}  // namespace gpumemd::muon
