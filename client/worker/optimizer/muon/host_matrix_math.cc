#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

#include "client/worker/optimizer/muon/matrix_math.h"
#include "platform/shared_library.h"
#include "platform/status_macros.h"

namespace gpumemd::muon {
namespace {

using kernels::matrix::Normalization;

// Every BLAS has this function of Fortran's, whose matrices are column-major.
using Sgemm = void (*)(const char* operation_a, const char* operation_b,
                       const int* rows, const int* columns, const int* depth,
                       const float* alpha, const float* a, const int* leading_a,
                       const float* b, const int* leading_b, const float* beta,
                       float* c, const int* leading_c);

// A symmetric product is made in bands of this many rows, each of which ends at
// the diagonal.
constexpr uint32_t kBand = 192;

class HostMatrixMath final : public MatrixMath {
 public:
  HostMatrixMath(std::string name, Sgemm sgemm)
      : name_(std::move(name)), sgemm_(sgemm) {}

  std::string name() const override { return name_; }
  kernels::FloatType input_type() const override { return type(); }
  kernels::FloatType type() const override {
    return kernels::FloatType::kFloat32;
  }
  uint64_t scratch_bytes() const override { return 0; }
  absl::Status Use(char*, Stream) override { return absl::OkStatus(); }

  absl::Status Normalize(Normalization job) override {
    double parts[Normalization::kParts];
    job.scratch = parts;
    kernels::matrix::Normalize(job);
    return absl::OkStatus();
  }

  absl::Status Mirror(const kernels::matrix::Mirroring& job) override {
    kernels::matrix::Mirror(job);
    return absl::OkStatus();
  }

  absl::Status Multiply(const Product& product) override {
    for (uint32_t i = 0; i < product.result.count; ++i) {
      MultiplyRows(product, i, 0, product.result.rows, product.result.columns);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> MultiplyLower(const Product& product) override {
    const uint32_t side = product.result.rows;
    for (uint32_t i = 0; i < product.result.count; ++i) {
      for (uint32_t top = 0; top < side; top += kBand) {
        const uint32_t bottom = std::min(top + kBand, side);
        MultiplyRows(product, i, top, bottom - top, bottom);
      }
    }
    return side > kBand;
  }

 private:
  // The first `columns` of `rows` rows from `top` on, of matrix `index`.
  void MultiplyRows(const Product& product, uint32_t index, uint32_t top,
                    uint32_t rows, uint32_t columns) const {
    const auto at = [index](const Batch& batch) {
      return static_cast<float*>(batch.data) + index * batch.stride;
    };
    const auto& [result, left, right, scale] = product;
    const auto numbers = [](auto... each) {
      return std::array{static_cast<int>(each)...};
    };
    const auto [m, n, k, right_leading, left_leading, result_leading] =
        numbers(columns, rows, left.columns(), right.matrices.leading,
                left.matrices.leading, result.leading);
    const float zero = 0;
    // Read as column-major, each matrix is its transpose, so the factors swap.
    sgemm_(right.transposed ? "T" : "N", left.transposed ? "T" : "N", &m, &n,
           &k, &scale, at(right.matrices), &right_leading,
           at(left.matrices) + top * left.row_step(), &left_leading, &zero,
           at(result) + uint64_t{top} * result.leading, &result_leading);
  }

  std::string name_;
  Sgemm sgemm_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MatrixMath>> MakeHostMatrixMath() {
  ASSIGN_OR_RETURN(SharedLibrary blas,
                   SharedLibrary::Open(
                       {.product = "a BLAS",
                        .remedy = "install one, such as Debian's libopenblas0",
                        .variable = "GPUMEMD_BLAS_LIBRARY",
                        .names = {"libopenblas.so.0", "libblas.so.3"},
                        .carriers = {"libtorch_cpu.so"},
                        .probe = "sgemm_"}));
  Sgemm sgemm = nullptr;
  RETURN_IF_ERROR(blas.Find("sgemm_", sgemm));
  return std::unique_ptr<MatrixMath>(
      std::make_unique<HostMatrixMath>("the BLAS in " + blas.name(), sgemm));
}

}  // namespace gpumemd::muon
