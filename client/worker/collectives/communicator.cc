#include "gpumemd/communicator.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "client/worker/backend/backend.h"
#include "client/worker/collectives/collectives.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

constexpr std::array kSummable = {DType::kFloat16, DType::kBFloat16,
                                  DType::kFloat32, DType::kFloat64,
                                  DType::kInt32,   DType::kInt64};

absl::Status CheckOptions(const CommunicatorOptions& options) {
  if (options.rank < 0 || options.rank >= options.size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there is no rank %d in a group of %d; ranks count from 0",
        options.rank, options.size));
  }
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the timeout must be above zero");
  }
  std::error_code error;
  if (options.size > 1 &&
      !std::filesystem::is_directory(options.rendezvous_directory, error)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the rendezvous directory \"%s\" does not exist; create an empty one "
        "that all ranks can write",
        absl::Utf8SafeCEscape(options.rendezvous_directory)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Collectives>> Join(
    Device device, const CommunicatorOptions& options) {
  if (device.is_host()) return JoinGloo(options);
#if GPUMEMD_HAS_CUDA
  return JoinNccl(device.ordinal(), options);
#else
  return BuiltWithoutCuda(device);
#endif
}

}  // namespace

absl::StatusOr<Communicator> Communicator::Create(
    Device device, const CommunicatorOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  ASSIGN_OR_RETURN(auto collectives, Join(device, options));
  return Communicator(device, options, std::move(collectives));
}

Communicator::Communicator(Device device, const CommunicatorOptions& options,
                           std::unique_ptr<Collectives> collectives)
    : device_(device),
      rank_(options.rank),
      size_(options.size),
      collectives_(std::move(collectives)) {}

Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

std::string Communicator::backend() const { return collectives_->Name(); }

absl::Status Communicator::Register(const Tensor& tensor) {
  if (tensor.device() != device_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the tensor is on %s and the communicator on %s; use one device",
        tensor.device().ToString(), device_.ToString()));
  }
  if (tensor.bytes() == 0) return absl::OkStatus();
  return collectives_->Register(tensor);
}

absl::Status Communicator::AllReduce(void* data, uint64_t count, DType dtype,
                                     Stream stream) {
  if (std::ranges::find(kSummable, dtype) == kSummable.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot sum %s; use float16, bfloat16, float32, "
                        "float64, int32 or int64",
                        std::string(DTypeName(dtype))));
  }
  if (count == 0) return absl::OkStatus();
  if (data == nullptr) return absl::InvalidArgumentError("data is null");
  return collectives_->AllReduce(data, count, dtype, stream);
}

absl::Status Communicator::Synchronize(Stream stream) {
  return collectives_->Synchronize(stream);
}

}  // namespace gpumemd
