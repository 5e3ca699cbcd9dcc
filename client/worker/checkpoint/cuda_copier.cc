#include <algorithm>
#include <utility>

#include "client/worker/checkpoint/copier.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd::snapshot {
namespace {

// In any other mode, a call could end another thread's capture of a graph.
class RelaxedMode {
 public:
  RelaxedMode() { cudaThreadExchangeStreamCaptureMode(&other_); }
  ~RelaxedMode() { cudaThreadExchangeStreamCaptureMode(&other_); }
  RelaxedMode(const RelaxedMode&) = delete;
  RelaxedMode& operator=(const RelaxedMode&) = delete;

 private:
  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

template <auto kRelease, typename Handle = void*>
auto Releaser(int ordinal) {
  return kernels::cuda::Releaser<Handle>(ordinal, [](Handle handle) {
    const RelaxedMode relaxed;
    return kRelease(handle);
  });
}

class CudaCopier final : public Copier {
 public:
  explicit CudaCopier(int ordinal) : ordinal_(ordinal) {}

  absl::Status Start() {
    cudaEvent_t event = nullptr;
    RETURN_IF_ERROR(Call("create an event", [&] {
      return cudaEventCreateWithFlags(
          &event, cudaEventBlockingSync | cudaEventDisableTiming);
    }));
    event_ = {event, Releaser<cudaEventDestroy, cudaEvent_t>(ordinal_)};
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(Call("create a stream", [&] {
      return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    }));
    stream_ = {stream, Releaser<cudaStreamDestroy, cudaStream_t>(ordinal_)};
    return absl::OkStatus();
  }

  // Faulting the pages in on all cores is faster than cudaMallocHost.
  absl::StatusOr<Scratch> AllocateOnHost(uint64_t bytes) override {
    bytes = std::max<uint64_t>(bytes, 1);
    ASSIGN_OR_RETURN(Scratch pages, AllocatePages(bytes));
    ASSIGN_OR_RETURN(std::shared_ptr<void> pin,
                     Pin(pages.get(), bytes, /*read_only=*/false));
    auto release = [pin = std::move(pin),
                    unmap = pages.get_deleter()](char* start) mutable {
      pin.reset();
      unmap(start);
    };
    return Scratch(pages.release(), std::move(release));
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(char* data, uint64_t bytes,
                                            bool read_only) override {
    RETURN_IF_ERROR(Call("pin host memory", [&] {
      return cudaHostRegister(
          data, bytes,
          cudaHostRegisterPortable |
              (read_only ? cudaHostRegisterReadOnly : cudaHostRegisterMapped));
    }));
    return std::shared_ptr<void>(data, Releaser<cudaHostUnregister>(ordinal_));
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return Call("copy a tensor", [&] {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get());
    });
  }

  absl::Status Follow(Stream stream) override {
    return Call("order two streams", [&] {
      const cudaError_t error = cudaEventRecord(event_.get(), stream);
      return error != cudaSuccess
                 ? error
                 : cudaStreamWaitEvent(stream_.get(), event_.get());
    });
  }
  absl::Status Wait() override {
    return Call("finish copying",
                [&] { return cudaStreamSynchronize(stream_.get()); });
  }

  absl::Status WaitAsleep() override {
    return Call("finish copying", [&] {
      const cudaError_t error = cudaEventRecord(event_.get(), stream_.get());
      return error != cudaSuccess ? error : cudaEventSynchronize(event_.get());
    });
  }

  bool IsBusy(Stream stream) override {
    bool busy = false;
    // The calls that queue the work report any fault.
    Call("ask about a stream", [&] {
      // Asking a stream that is being captured would end the capture.
      cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
      busy = cudaStreamIsCapturing(stream, &capture) == cudaSuccess &&
             capture == cudaStreamCaptureStatusNone &&
             cudaStreamQuery(stream) == cudaErrorNotReady;
      return cudaGetLastError();  // Or a later launch would find it.
    }).IgnoreError();
    return busy;
  }

  std::shared_ptr<void> SpareCaptures() override {
    // The runtime would otherwise give a new thread a context on GPU 0.
    struct Scope {
      kernels::cuda::DeviceScope device;
      RelaxedMode relaxed;
      explicit Scope(int ordinal) : device(ordinal) {}
    };
    return std::make_shared<Scope>(ordinal_);
  }

 private:
  template <typename Body>
  absl::Status Call(std::string_view action, Body body) {
    return kernels::cuda::OnDevice(ordinal_, action, [&] {
      const RelaxedMode relaxed;
      return body();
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
