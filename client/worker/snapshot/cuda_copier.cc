#include <algorithm>
#include <utility>

#include "client/worker/snapshot/copier.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd::snapshot {
namespace {

using kernels::cuda::Releaser;

// What a device copy leaves free, for the allocations of the next steps.
constexpr uint64_t kHeadroomBytes = uint64_t{1} << 30;

class CudaCopier final : public Copier {
 public:
  explicit CudaCopier(int ordinal) : ordinal_(ordinal) {}

  absl::Status Start() {
    ASSIGN_OR_RETURN(event_, kernels::cuda::CreateEvent(ordinal_));
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(Call("create a stream", [&] {
      return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    }));
    stream_ = {stream, Releaser(ordinal_, cudaStreamDestroy)};
    return absl::OkStatus();
  }

  Scratch TryAllocateOnGpu(uint64_t bytes) override {
    void* memory = nullptr;
    Call("allocate", [&] {
      size_t free = 0;
      size_t total = 0;
      if (cudaMemGetInfo(&free, &total) == cudaSuccess &&
          free >= bytes + kHeadroomBytes &&
          cudaMalloc(&memory, std::max<uint64_t>(bytes, 1)) != cudaSuccess) {
        memory = nullptr;
      }
      return cudaGetLastError();
    }).IgnoreError();
    return {static_cast<char*>(memory), Releaser(ordinal_, cudaFree)};
  }

  // Faulting the pages in on all cores is faster than cudaMallocHost.
  absl::StatusOr<Scratch> AllocateOnHost(uint64_t bytes) override {
    bytes = std::max<uint64_t>(bytes, 1);
    ASSIGN_OR_RETURN(Scratch pages, AllocatePages(bytes));
    RETURN_IF_ERROR(Call("pin host memory", [&] {
      return cudaHostRegister(pages.get(), bytes, cudaHostRegisterPortable);
    }));
    auto release = [unpin = Releaser(ordinal_, cudaHostUnregister),
                    unmap = pages.get_deleter()](char* start) {
      unpin(start);
      unmap(start);
    };
    return Scratch(pages.release(), std::move(release));
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return Call("copy a tensor", [&] {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get());
    });
  }

  absl::Status Follow(Stream stream) override {
    return Order(stream, stream_.get());
  }
  absl::Status Precede(Stream stream) override {
    return Order(stream_.get(), stream);
  }
  absl::Status Wait() override {
    return Call("finish copying",
                [&] { return cudaStreamSynchronize(stream_.get()); });
  }

 private:
  // In any other mode, a call could end another thread's capture of a graph.
  template <typename Body>
  absl::Status Call(std::string_view action, Body body) {
    return kernels::cuda::OnDevice(ordinal_, action, [&] {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      const cudaError_t error = body();
      cudaThreadExchangeStreamCaptureMode(&mode);
      return error;
    });
  }

  absl::Status Order(cudaStream_t first, cudaStream_t second) {
    return Call("order two streams", [&] {
      const cudaError_t error = cudaEventRecord(event_.get(), first);
      return error != cudaSuccess ? error
                                  : cudaStreamWaitEvent(second, event_.get());
    });
  }

  int ordinal_;
  kernels::cuda::Event event_;
  std::unique_ptr<CUstream_st, std::function<void(cudaStream_t)>> stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Copier>> MakeCudaCopier(int ordinal) {
  auto copier = std::make_unique<CudaCopier>(ordinal);
  RETURN_IF_ERROR(copier->Start());
  return std::unique_ptr<Copier>(std::move(copier));
}

}  // namespace gpumemd::snapshot
