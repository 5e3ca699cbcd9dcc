#include "gpumemd/sparsity.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "client/capi/boundary.h"

namespace sparsity = gpumemd::sparsity;
using gpumemd::Device;
using gpumemd::DType;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

struct gpumemd_sparse_linear {
  std::unique_ptr<sparsity::Linear> linear;
};

namespace {

int GuardOn(const char* device, absl::FunctionRef<absl::Status(Device)> body) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    ASSIGN_OR_RETURN(const Device parsed, Device::Parse(device));
    return body(parsed);
  });
}

}  // namespace

int gpumemd_sparse_compute_mask(const char* device,
                                const gpumemd_sparse_weight* weight,
                                int32_t pattern, uint8_t* mask, uint32_t* fault,
                                void* stream) {
  return GuardOn(device, [&](Device on) {
    REQUIRE(weight);
    return sparsity::ComputeMask(
        on,
        {weight->data, static_cast<DType>(weight->dtype), weight->size,
         weight->channel_stride, weight->row_stride},
        static_cast<sparsity::Pattern>(pattern), mask, fault, AsStream(stream));
  });
}

int gpumemd_sparse_pack_mask(const char* device, const void* kept,
                             uint64_t size, uint8_t* mask, void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::PackMask(on, static_cast<const bool*>(kept), size, mask,
                              AsStream(stream));
  });
}

int gpumemd_sparse_unpack_mask(const char* device, const uint8_t* mask,
                               uint64_t size, void* kept, void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::UnpackMask(on, mask, size, static_cast<bool*>(kept),
                                AsStream(stream));
  });
}

int gpumemd_sparse_apply_masks(const char* device,
                               const gpumemd_masked_tensor* tensors,
                               uint64_t count, void* stream) {
  return GuardOn(device, [&](Device on) {
    REQUIRE_ARRAY(tensors, count);
    std::vector<sparsity::MaskedTensor> converted;
    converted.reserve(count);
    for (const gpumemd_masked_tensor& t : std::span(tensors, count)) {
      converted.push_back(
          {t.data, static_cast<DType>(t.dtype), t.size, t.mask});
    }
    return sparsity::ApplyMasks(on, converted, AsStream(stream));
  });
}

int gpumemd_sparse_search(const char* device, const float* matrix,
                          uint64_t rows, uint64_t columns,
                          const gpumemd_search_options* options, int64_t* order,
                          gpumemd_search_result* result, void* stream) {
  return GuardOn(device, [&](Device on) -> absl::Status {
    REQUIRE_ARRAY(matrix, rows * columns);
    REQUIRE(options);
    REQUIRE_ARRAY(order, columns);
    REQUIRE(result);
    sparsity::SearchOptions converted = {on, AsStream(stream), options->seed,
                                         options->effort};
    if (!(options->seconds < 0)) {
      ASSIGN_OR_RETURN(converted.budget, gpumemd::capi::ToDuration(
                                             "the budget", options->seconds));
    }
    if (options->progress != nullptr) {
      converted.progress = [options](double done) {
        return options->progress(done, options->progress_context) != 0;
      };
    }
    ASSIGN_OR_RETURN(const sparsity::ChannelOrder found,
                     sparsity::SearchChannelOrder({matrix, rows * columns},
                                                  columns, converted));
    std::ranges::copy(found.order, order);
    *result = {found.kept_before, found.kept_after, found.bound};
    return absl::OkStatus();
  });
}

int gpumemd_sparse_compress(const char* device, const void* dense,
                            int32_t dtype, uint64_t size, void* values,
                            uint8_t* metadata, uint32_t* fault, void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::Compress(
        on, dense, {values, metadata, static_cast<DType>(dtype), size}, fault,
        AsStream(stream));
  });
}

int gpumemd_sparse_decompress(const char* device, const void* values,
                              const uint8_t* metadata, int32_t dtype,
                              uint64_t size, void* dense, uint32_t* fault,
                              void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::Decompress(
        on,
        {const_cast<void*>(values), const_cast<uint8_t*>(metadata),
         static_cast<DType>(dtype), size},
        dense, fault, AsStream(stream));
  });
}

int gpumemd_sparse_quantize(const char* device, const void* values,
                            int32_t dtype, uint64_t rows, uint64_t columns,
                            int8_t* quantized, float* scales, uint32_t* fault,
                            void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::Quantize(on, values, static_cast<DType>(dtype),
                              {quantized, scales, rows, columns}, fault,
                              AsStream(stream));
  });
}

int gpumemd_sparse_dequantize(const char* device, const int8_t* quantized,
                              const float* scales, uint64_t rows,
                              uint64_t columns, int32_t dtype, void* values,
                              void* stream) {
  return GuardOn(device, [&](Device on) {
    return sparsity::Dequantize(on,
                                {const_cast<int8_t*>(quantized),
                                 const_cast<float*>(scales), rows, columns},
                                values, static_cast<DType>(dtype),
                                AsStream(stream));
  });
}

int gpumemd_sparse_linear_create(const char* device, const void* weight,
                                 const void* bias, int32_t dtype,
                                 uint64_t outputs, uint64_t inputs,
                                 void* stream, gpumemd_sparse_linear** linear) {
  return GuardOn(device, [&](Device on) -> absl::Status {
    REQUIRE(linear);
    ASSIGN_OR_RETURN(
        auto created,
        sparsity::Linear::Create(
            on, {weight, bias, static_cast<DType>(dtype), outputs, inputs},
            AsStream(stream)));
    *linear = new gpumemd_sparse_linear{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_sparse_linear_release(gpumemd_sparse_linear* linear) {
  delete linear;
}

int gpumemd_sparse_linear_tune(gpumemd_sparse_linear* linear, const void* input,
                               void* output, uint64_t rows, int32_t* algorithm,
                               double* seconds, void* stream) {
  return Guard([&]() -> absl::Status {
    REQUIRE(linear);
    REQUIRE(algorithm);
    REQUIRE(seconds);
    ASSIGN_OR_RETURN(
        const sparsity::Linear::Choice choice,
        linear->linear->Tune({input, output, rows}, AsStream(stream)));
    *algorithm = choice.algorithm;
    *seconds = absl::ToDoubleSeconds(choice.time);
    return absl::OkStatus();
  });
}

int gpumemd_sparse_linear_forward(gpumemd_sparse_linear* linear,
                                  const void* input, void* output,
                                  uint64_t rows, int32_t algorithm,
                                  void* stream) {
  return Guard([&] {
    REQUIRE(linear);
    return linear->linear->Forward({input, output, rows}, algorithm,
                                   AsStream(stream));
  });
}
