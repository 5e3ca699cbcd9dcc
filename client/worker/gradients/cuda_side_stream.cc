#include <functional>
#include <memory>
#include <vector>

#include "client/worker/gradients/side_stream.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using kernels::cuda::Event;
using kernels::cuda::OnDevice;

class CudaSideStream final : public SideStream {
 public:
  CudaSideStream(int ordinal, cudaStream_t stream, Event link)
      : ordinal_(ordinal),
        stream_(stream, kernels::cuda::Releaser(ordinal, cudaStreamDestroy)),
        link_(std::move(link)) {}

  Stream get() const override { return stream_.get(); }
  absl::Status Follow(Stream other) override { return Order(other, get()); }
  absl::Status Join(Stream other) override { return Order(get(), other); }

  absl::Status Mark(size_t mark) override {
    while (marks_.size() <= mark) {
      ASSIGN_OR_RETURN(Event event, kernels::cuda::CreateEvent(ordinal_));
      marks_.push_back(std::move(event));
    }
    return OnDevice(ordinal_, "mark a stream",
                    [&] { return cudaEventRecord(marks_[mark].get(), get()); });
  }

  absl::Status Await(size_t mark, Stream other) override {
    if (mark >= marks_.size()) return absl::OkStatus();
    return OnDevice(ordinal_, "order two streams", [&] {
      return cudaStreamWaitEvent(other, marks_[mark].get());
    });
  }

 private:
  absl::Status Order(Stream first, Stream second) {
    return OnDevice(ordinal_, "order two streams", [&] {
      const cudaError_t error = cudaEventRecord(link_.get(), first);
      return error != cudaSuccess ? error
                                  : cudaStreamWaitEvent(second, link_.get());
    });
  }

  int ordinal_;
  std::unique_ptr<CUstream_st, std::function<void(cudaStream_t)>> stream_;
  Event link_;
  std::vector<Event> marks_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SideStream>> MakeCudaSideStream(int ordinal) {
  ASSIGN_OR_RETURN(Event link, kernels::cuda::CreateEvent(ordinal));
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(OnDevice(ordinal, "create a stream", [&] {
    int highest = 0;
    const cudaError_t error =
        cudaDeviceGetStreamPriorityRange(nullptr, &highest);
    return error != cudaSuccess ? error
                                : cudaStreamCreateWithPriority(
                                      &stream, cudaStreamNonBlocking, highest);
  }));
  return {std::make_unique<CudaSideStream>(ordinal, stream, std::move(link))};
}

}  // namespace gpumemd
