#include <memory>

#include "examples/demo/layers.h"

namespace demo {

template <typename Body>
__global__ void ForEachKernel(int64_t count, Body body) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

struct Gpu {
  template <typename Body>
  static void ForEach(int64_t count, Body body) {
    constexpr unsigned kThreads = 128;
    void* arguments[] = {&count, &body};
    // A failure shows in cudaGetLastError.
    cudaLaunchKernel(reinterpret_cast<const void*>(ForEachKernel<Body>),
                     (count + kThreads - 1) / kThreads, kThreads, arguments, 0,
                     nullptr);
  }

  static void Multiply(const Product& product) {
    const int64_t columns = product.out.columns;
    ForEach(product.out.rows * columns, [=] DEMO_PORTABLE(int64_t i) {
      float sum = 0;
      for (int64_t k = 0; k < product.left.columns; ++k) {
        sum += product.left(i / columns, k) * product.right(k, i % columns);
      }
      product.out.data[i] = sum;
    });
  }
};

namespace {

absl::Status ToStatus(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(cudaGetErrorString(error));
}

class GpuModel final : public Model {
 public:
  explicit GpuModel(int ordinal) { cudaSetDevice(ordinal); }

  absl::Status Initialize(const Memory& memory) override {
    InitializeWeights<Gpu>(memory);
    return ToStatus(cudaGetLastError());
  }

  absl::Status Backward(const Memory& memory, uint64_t seed) override {
    ForwardAndBackward<Gpu>(memory, seed);
    return ToStatus(cudaGetLastError());
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    return ToStatus(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  }
};

}  // namespace

std::unique_ptr<Model> MakeGpuModel(int ordinal) {
  return std::make_unique<GpuModel>(ordinal);
}

}  // namespace demo
