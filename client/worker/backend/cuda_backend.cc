#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "client/worker/backend/backend.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::cuda::Event;
using kernels::cuda::OnDevice;
using kernels::cuda::Releaser;

class CudaBackend final : public Backend {
 public:
  CudaBackend(int ordinal, std::unique_ptr<kernels::Kernels> kernels)
      : ordinal_(ordinal), kernels_(std::move(kernels)) {}

  absl::Status PrepareRing() {
    for (Event& slot : copied_) {
      ASSIGN_OR_RETURN(slot, kernels::cuda::CreateEvent(ordinal_));
    }
    return GrowRing(kFirstSlotBytes);
  }

  const kernels::Kernels& kernels() const override { return *kernels_; }

  absl::StatusOr<Scratch> Allocate(uint64_t bytes) override {
    void* memory = nullptr;
    RETURN_IF_ERROR(OnDevice(ordinal_, "allocate the step's tables",
                             [&] { return cudaMalloc(&memory, bytes); }));
    return Scratch(static_cast<char*>(memory), Releaser(ordinal_, cudaFree));
  }

  absl::Status Zero(void* memory, uint64_t bytes, Stream stream) override {
    if (bytes == 0) return absl::OkStatus();
    return OnDevice(ordinal_, "clear memory",
                    [&] { return cudaMemsetAsync(memory, 0, bytes, stream); });
  }

  absl::Status Upload(void* destination,
                      std::initializer_list<std::string_view> pieces,
                      Stream stream) override {
    RETURN_IF_ERROR(RefuseCapture(stream));
    uint64_t bytes = 0;
    for (const std::string_view piece : pieces) bytes += piece.size();
    if (bytes > slot_bytes_) RETURN_IF_ERROR(GrowRing(bytes));
    const uint64_t index = uploads_++ % kUploadDepth;
    char* slot = rings_.back().get() + index * slot_bytes_;
    cudaEvent_t copied = copied_[index].get();
    return OnDevice(ordinal_, "queue the step", [&] {
      cudaError_t error = cudaEventSynchronize(copied);
      if (error != cudaSuccess) return error;
      char* at = slot;
      for (const std::string_view piece : pieces) {
        at = std::copy(piece.begin(), piece.end(), at);
      }
      error =
          cudaMemcpyAsync(destination, slot, bytes, cudaMemcpyDefault, stream);
      return error != cudaSuccess ? error : cudaEventRecord(copied, stream);
    });
  }

  absl::Status Write(void* destination, std::string_view bytes,
                     Stream stream) override {
    if (bytes.empty()) return absl::OkStatus();
    // From pageable memory, this returns once the source may be reused.
    return OnDevice(ordinal_, "copy to the GPU", [&] {
      return cudaMemcpyAsync(destination, bytes.data(), bytes.size(),
                             cudaMemcpyHostToDevice, stream);
    });
  }

  absl::Status Read(void* destination, const void* source, uint64_t bytes,
                    Stream stream) override {
    RETURN_IF_ERROR(OnDevice(ordinal_, "copy from the GPU", [&] {
      return cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost,
                             stream);
    }));
    return Synchronize(stream);
  }

  absl::Status Synchronize(Stream stream) override {
    return OnDevice(ordinal_, "finish the queued work",
                    [&] { return cudaStreamSynchronize(stream); });
  }

 private:
  static constexpr uint64_t kFirstSlotBytes = 64 << 10;

  // A graph would replay one slot of the ring, with stale contents.
  absl::Status RefuseCapture(Stream stream) const {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RETURN_IF_ERROR(OnDevice(ordinal_, "use the stream", [&] {
      return cudaStreamIsCapturing(stream, &capture);
    }));
    if (capture == cudaStreamCaptureStatusNone) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "a step cannot be captured in a CUDA graph; capture forward and "
        "backward, and step outside the graph");
  }

  absl::Status GrowRing(uint64_t slot_bytes) {
    slot_bytes = std::bit_ceil(slot_bytes);
    void* memory = nullptr;
    RETURN_IF_ERROR(OnDevice(ordinal_, "allocate pinned memory", [&] {
      return cudaMallocHost(&memory, slot_bytes * kUploadDepth);
    }));
    rings_.emplace_back(static_cast<char*>(memory),
                        Releaser(ordinal_, cudaFreeHost));
    slot_bytes_ = slot_bytes;
    return absl::OkStatus();
  }

  int ordinal_;
  std::unique_ptr<kernels::Kernels> kernels_;
  // The last is in use. Freeing an outgrown one would wait for the GPU.
  std::vector<Scratch> rings_;
  std::array<Event, kUploadDepth> copied_;
  uint64_t slot_bytes_ = 0;
  uint64_t uploads_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int ordinal) {
  ASSIGN_OR_RETURN(auto kernels, kernels::MakeCudaKernels(ordinal));
  auto backend = std::make_unique<CudaBackend>(ordinal, std::move(kernels));
  RETURN_IF_ERROR(backend->PrepareRing());
  return std::unique_ptr<Backend>(std::move(backend));
}

}  // namespace gpumemd
