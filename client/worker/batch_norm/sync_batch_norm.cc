#include "gpumemd/sync_batch_norm.h"

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/backend/backend.h"
#include "kernels/batch_norm/batch_norm.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

namespace norm = kernels::batch_norm;

// A GPU's grid has at most 2^31 tiles, and small planes make several a channel.
constexpr int64_t kMostChannels = 1 << 26;
constexpr int64_t kMostElements = int64_t{1} << 56;

static_assert(sizeof(norm::Saved) ==
              BatchNormInput::kSavedPerChannel * sizeof(float));

absl::StatusOr<kernels::FloatType> ToFloatType(DType dtype, const char* what) {
  if (dtype == DType::kFloat32) return kernels::FloatType::kFloat32;
  if (dtype == DType::kFloat16) return kernels::FloatType::kFloat16;
  if (dtype == DType::kBFloat16) return kernels::FloatType::kBFloat16;
  return absl::InvalidArgumentError(absl::StrCat(
      "a batch norm's ", what, " cannot be ", std::string(DTypeName(dtype)),
      "; use float32, float16 or bfloat16"));
}

absl::StatusOr<norm::Shape> ToShape(const BatchShape& shape) {
  const auto [outer, channels, inner, dtype] = shape;
  if (outer < 0 || inner < 0 || channels < 1 || channels > kMostChannels ||
      inner > kMostElements / channels ||
      outer > kMostElements / channels / (inner > 0 ? inner : 1)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a batch cannot have the shape [", outer, ", ", channels, ", ", inner,
        "]; give it 1 to 2^26 channels and 0 to 2^56 elements"));
  }
  ASSIGN_OR_RETURN(const auto type, ToFloatType(dtype, "input"));
  return norm::Shape{outer, channels, inner, type};
}

absl::Status Missing(const char* what) {
  return absl::InvalidArgumentError(
      absl::StrCat("the batch norm needs ", what, ", which is null"));
}

// Where the parts of a workspace start. The coefficients come first.
struct Workspace {
  uint64_t partials;
  uint64_t exchanged;
  uint64_t end;
};

}  // namespace

struct SyncBatchNorm::Impl {
  Workspace LayOut(const norm::Shape& shape) const {
    const uint64_t channels = shape.channels;
    const uint64_t partials = channels * sizeof(norm::Coefficients);
    const uint64_t exchanged = partials + channels * sizeof(norm::Partial) *
                                              on->PartialsPerChannel(shape);
    return {partials, exchanged,
            exchanged + channels * communicator.size() * sizeof(norm::Moments)};
  }

  int Ranks(const BatchNormInput& input) const {
    return input.statistics == BatchStatistics::kAllRanks ? communicator.size()
                                                          : 1;
  }

  // Fills what both directions share, and returns the memory for the exchange.
  template <typename Pass>
  absl::StatusOr<void*> Begin(const BatchNormInput& input, Pass& pass) const {
    ASSIGN_OR_RETURN(pass.shape, ToShape(input.shape));
    ASSIGN_OR_RETURN(pass.parameter_type,
                     ToFloatType(input.parameter_dtype, "parameters"));
    if (input.statistics < BatchStatistics::kAllRanks ||
        input.statistics > BatchStatistics::kRunning) {
      return absl::InvalidArgumentError("statistics is no BatchStatistics");
    }
    if (input.input == nullptr && input.shape.outer * input.shape.inner > 0) {
      return Missing("input");
    }
    if (input.saved == nullptr) return Missing("saved");
    if (input.workspace == nullptr) return Missing("workspace");
    if (reinterpret_cast<uintptr_t>(input.workspace) % 16 != 0) {
      return absl::InvalidArgumentError("align the workspace to 16 bytes");
    }
    const Workspace layout = LayOut(pass.shape);
    auto* workspace = static_cast<char*>(input.workspace);
    pass.input = input.input;
    pass.weight = input.weight;
    pass.saved = reinterpret_cast<norm::Saved*>(input.saved);
    pass.coefficients = reinterpret_cast<norm::Coefficients*>(workspace);
    pass.partials =
        reinterpret_cast<norm::Partial*>(workspace + layout.partials);
    return workspace + layout.exchanged;
  }

  Communicator communicator;
  std::unique_ptr<norm::Kernels> on;
};

absl::StatusOr<SyncBatchNorm> SyncBatchNorm::Create(Communicator communicator) {
  const Device device = communicator.device();
  auto impl = std::make_unique<Impl>(Impl{std::move(communicator)});
  if (device.is_host()) {
    impl->on = norm::MakeCpuKernels();
  } else {
#if GPUMEMD_HAS_CUDA
    impl->on = norm::MakeCudaKernels(device.ordinal());
#else
    return BuiltWithoutCuda(device);
#endif
  }
  return SyncBatchNorm(std::move(impl));
}

SyncBatchNorm::SyncBatchNorm(std::unique_ptr<Impl> impl)
    : impl_(std::move(impl)) {}
SyncBatchNorm::SyncBatchNorm(SyncBatchNorm&&) noexcept = default;
SyncBatchNorm& SyncBatchNorm::operator=(SyncBatchNorm&&) noexcept = default;
SyncBatchNorm::~SyncBatchNorm() = default;

absl::StatusOr<uint64_t> SyncBatchNorm::WorkspaceBytes(
    const BatchShape& shape) const {
  ASSIGN_OR_RETURN(const norm::Shape checked, ToShape(shape));
  return impl_->LayOut(checked).end;
}

absl::Status SyncBatchNorm::Forward(const BatchNormInput& input,
                                    const BatchNormForward& forward,
                                    Stream stream) {
  norm::Forward pass = {
      .residual = forward.residual,
      .output = forward.output,
      .relu = forward.relu,
      .bias = forward.bias,
      .epsilon = forward.epsilon,
      .training = input.statistics != BatchStatistics::kRunning,
      .running_mean = forward.running_mean,
      .running_variance = forward.running_variance,
      .batches = forward.batches,
      .momentum = forward.momentum,
      .ranks = impl_->Ranks(input)};
  ASSIGN_OR_RETURN(void* exchanged, impl_->Begin(input, pass));
  ASSIGN_OR_RETURN(pass.running_type,
                   ToFloatType(forward.running_dtype, "running statistics"));
  const int64_t values = input.shape.outer * input.shape.inner;
  if (pass.output == nullptr && values > 0) return Missing("output");
  if (!(pass.epsilon >= 0)) {
    return absl::InvalidArgumentError("a batch norm's eps must be 0 or more");
  }
  const bool tracks =
      pass.running_mean != nullptr || pass.running_variance != nullptr;
  if (tracks || !pass.training) {
    if (pass.running_mean == nullptr) return Missing("running_mean");
    if (pass.running_variance == nullptr) return Missing("running_variance");
  }

  if (pass.training) {
    if (tracks && !(pass.momentum >= 0) && pass.batches == nullptr) {
      return Missing("the count of batches for a plain average");
    }
    if (pass.ranks == 1 && values == 1) {
      return absl::InvalidArgumentError(
          "a batch norm needs more than 1 value per channel to train; use a "
          "larger batch, or evaluation mode");
    }
    const int64_t channels = input.shape.channels;
    auto* gathered = static_cast<norm::Moments*>(exchanged);
    pass.gathered = gathered;
    pass.own = gathered + impl_->communicator.rank() * channels;
    RETURN_IF_ERROR(impl_->on->Measure(pass, stream));
    if (pass.ranks > 1) {
      RETURN_IF_ERROR(impl_->communicator.AllGather(
          pass.own, gathered, channels * sizeof(norm::Moments), DType::kUInt8,
          stream));
    }
  }
  return impl_->on->Normalize(pass, stream);
}

absl::Status SyncBatchNorm::Backward(const BatchNormInput& input,
                                     const BatchNormBackward& backward,
                                     Stream stream) {
  norm::Backward pass = {.relu_output = backward.relu_output,
                         .output_gradient = backward.output_gradient,
                         .input_gradient = backward.input_gradient,
                         .residual_gradient = backward.residual_gradient,
                         .weight_gradient = backward.weight_gradient,
                         .bias_gradient = backward.bias_gradient};
  ASSIGN_OR_RETURN(void* exchanged, impl_->Begin(input, pass));
  if (pass.output_gradient == nullptr &&
      input.shape.outer * input.shape.inner > 0) {
    return Missing("output_gradient");
  }
  if (impl_->Ranks(input) > 1) {
    pass.sums = static_cast<norm::GradientSums*>(exchanged);
  }
  RETURN_IF_ERROR(impl_->on->Sum(pass, stream));
  // Even where this rank wants no input gradient, since another may.
  if (pass.sums != nullptr) {
    RETURN_IF_ERROR(impl_->communicator.AllReduce(
        pass.sums, 2 * input.shape.channels, DType::kFloat64, stream));
  }
  if (pass.input_gradient == nullptr && pass.residual_gradient == nullptr) {
    return absl::OkStatus();
  }
  return impl_->on->Propagate(pass, stream);
}

}  // namespace gpumemd
