#include <utility>

#include "client/capi/boundary.h"
#include "gpumemd/sync_batch_norm.h"

using gpumemd::DType;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

struct gpumemd_batch_norm {
  gpumemd::SyncBatchNorm norm;
};

namespace {

gpumemd::BatchShape ToShape(const gpumemd_batch_shape& shape) {
  return {shape.outer, shape.channels, shape.inner,
          static_cast<DType>(shape.dtype)};
}

gpumemd::BatchNormInput ToInput(const gpumemd_batch_norm_input& input) {
  return {.shape = ToShape(input.shape),
          .statistics = static_cast<gpumemd::BatchStatistics>(input.statistics),
          .input = input.input,
          .parameter_dtype = static_cast<DType>(input.parameter_dtype),
          .weight = input.weight,
          .saved = input.saved,
          .workspace = input.workspace};
}

}  // namespace

int gpumemd_batch_norm_create(const gpumemd_communicator* communicator,
                              gpumemd_batch_norm** norm) {
  return Guard([&]() -> absl::Status {
    REQUIRE(communicator);
    REQUIRE(norm);
    ASSIGN_OR_RETURN(auto created, gpumemd::SyncBatchNorm::Create(
                                       communicator->communicator));
    *norm = new gpumemd_batch_norm{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_batch_norm_release(gpumemd_batch_norm* norm) { delete norm; }

int gpumemd_batch_norm_workspace_bytes(const gpumemd_batch_norm* norm,
                                       const gpumemd_batch_shape* shape,
                                       uint64_t* bytes) {
  return Guard([&]() -> absl::Status {
    REQUIRE(norm);
    REQUIRE(shape);
    REQUIRE(bytes);
    ASSIGN_OR_RETURN(*bytes, norm->norm.WorkspaceBytes(ToShape(*shape)));
    return absl::OkStatus();
  });
}

int gpumemd_batch_norm_forward(
    gpumemd_batch_norm* norm, const gpumemd_batch_norm_input* input,
    const gpumemd_batch_norm_forward_arguments* forward, void* stream) {
  return Guard([&] {
    REQUIRE(norm);
    REQUIRE(input);
    REQUIRE(forward);
    return norm->norm.Forward(
        ToInput(*input),
        {.output = forward->output,
         .bias = forward->bias,
         .residual = forward->residual,
         .relu = forward->relu != 0,
         .epsilon = forward->epsilon,
         .running_dtype = static_cast<DType>(forward->running_dtype),
         .running_mean = forward->running_mean,
         .running_variance = forward->running_variance,
         .batches = forward->batches,
         .momentum = forward->momentum},
        AsStream(stream));
  });
}

int gpumemd_batch_norm_backward(
    gpumemd_batch_norm* norm, const gpumemd_batch_norm_input* input,
    const gpumemd_batch_norm_backward_arguments* backward, void* stream) {
  return Guard([&] {
    REQUIRE(norm);
    REQUIRE(input);
    REQUIRE(backward);
    return norm->norm.Backward(
        ToInput(*input),
        {.output_gradient = backward->output_gradient,
         .relu_output = backward->relu_output,
         .input_gradient = backward->input_gradient,
         .residual_gradient = backward->residual_gradient,
         .weight_gradient = backward->weight_gradient,
         .bias_gradient = backward->bias_gradient},
        AsStream(stream));
  });
}
