#ifndef GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MATRIX_MATH_H_
#define GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MATRIX_MATH_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"
#include "kernels/matrix/matrix_kernels.h"
#include "platform/status_macros.h"

namespace gpumemd::muon {

using kernels::matrix::Batch;

struct Factor {
  Batch matrices;
  bool transposed = false;

  uint32_t columns() const {
    return transposed ? matrices.rows : matrices.columns;
  }
  // The elements from one row, or column, of the factor to the next.
  uint64_t row_step() const { return transposed ? 1 : matrices.leading; }
  uint64_t column_step() const { return transposed ? matrices.leading : 1; }
};

// result = scale * left * right, for each matrix of a batch.
struct Product {
  Batch result;
  Factor left;
  Factor right;
  float scale;
};

// What is added to a symmetric product: factor * addend + diagonal * I.
struct Terms {
  const void* addend = nullptr;  // Laid out as the result. Null for no terms.
  float factor = 0;
  float diagonal = 0;
};

// One device's products, which are cuBLAS's, CUTLASS's or a BLAS's, and its
// kernels around them. Each call is ordered on `stream`, and none waits for the
// GPU.
class MatrixMath {
 public:
  // The most matrices in a batch.
  static constexpr uint32_t kMaxBatch = 1024;

  virtual ~MatrixMath() = default;

  // The library in use, such as "cuBLAS 13.1".
  virtual std::string name() const = 0;
  // The elements before Normalize, and after it. Both have the same size.
  virtual kernels::FloatType input_type() const = 0;
  virtual kernels::FloatType type() const = 0;
  // What the calls until the next Use need besides their operands.
  virtual uint64_t scratch_bytes() const = 0;
  virtual absl::Status Use(char* scratch, Stream stream) = 0;

  // It brings the job's scratch itself.
  virtual absl::Status Normalize(kernels::matrix::Normalization job) = 0;
  virtual absl::Status Multiply(const Product& product) = 0;
  // For a result that is known to be symmetric. Just one factor is transposed.
  virtual absl::Status MultiplySymmetric(const Product& product, Terms terms) {
    ASSIGN_OR_RETURN(const bool half, MultiplyLower(product));
    if (!half && terms.addend == nullptr) return absl::OkStatus();
    return Mirror({product.result, terms.addend, terms.factor, terms.diagonal});
  }

 private:
  virtual absl::Status Mirror(const kernels::matrix::Mirroring& job) = 0;
  // Returns true if it has saved work by leaving the upper triangle to Mirror.
  virtual absl::StatusOr<bool> MultiplyLower(const Product& product) = 0;
};

absl::StatusOr<std::unique_ptr<MatrixMath>> MakeHostMatrixMath();
absl::StatusOr<std::unique_ptr<MatrixMath>> MakeCudaMatrixMath(int ordinal);

}  // namespace gpumemd::muon

#endif  // GPUMEMD_CLIENT_WORKER_OPTIMIZER_MUON_MATRIX_MATH_H_
