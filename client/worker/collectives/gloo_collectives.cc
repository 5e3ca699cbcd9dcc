#include <gloo/allreduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <exception>
#include <memory>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/collectives/collectives.h"
#include "client/worker/collectives/file_store.h"
#include "kernels/float_type.h"

namespace gpumemd {
namespace {

// A type that adds as it is stored. Unsigned ones wrap, as NCCL's integers do.
template <typename T>
struct Native {
  using Storage = T;
  static T Widen(T value) { return value; }
  static T Narrow(T value) { return value; }
};

template <typename Format>
void SumInPlace(gloo::AllreduceOptions& options, void* data, uint64_t count) {
  using Storage = typename Format::Storage;
  options.setOutput(static_cast<Storage*>(data), count);
  options.setReduceFunction(
      [](void* sum, const void* a, const void* b, size_t size) {
#pragma omp simd
        for (size_t i = 0; i < size; ++i) {
          static_cast<Storage*>(sum)[i] =
              Format::Narrow(Format::Widen(static_cast<const Storage*>(a)[i]) +
                             Format::Widen(static_cast<const Storage*>(b)[i]));
        }
      });
  gloo::allreduce(options);
}

auto SumFor(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return SumInPlace<kernels::Float16>;
    case DType::kBFloat16:
      return SumInPlace<kernels::BFloat16>;
    case DType::kFloat64:
      return SumInPlace<Native<double>>;
    case DType::kInt32:
      return SumInPlace<Native<uint32_t>>;
    case DType::kInt64:
      return SumInPlace<Native<uint64_t>>;
    default:
      return SumInPlace<Native<float>>;
  }
}

class GlooCollectives final : public Collectives {
 public:
  // A group of one has no context.
  explicit GlooCollectives(std::shared_ptr<gloo::Context> context)
      : context_(std::move(context)) {}

  std::string Name() const override { return "Gloo"; }
  absl::Status Register(const Tensor&) override { return absl::OkStatus(); }
  absl::Status Synchronize(Stream) override { return failure_; }

  absl::Status AllReduce(void* data, uint64_t count, DType dtype,
                         Stream) override {
    if (context_ == nullptr) return failure_;
    try {
      gloo::AllreduceOptions options(context_);
      SumFor(dtype)(options, data, count);
    } catch (const std::exception& error) {
      failure_ = absl::UnavailableError(
          absl::StrCat("a peer has died or stalled (", error.what(),
                       "); form the group again"));
      context_.reset();
    }
    return failure_;
  }

 private:
  std::shared_ptr<gloo::Context> context_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> JoinGloo(
    const CommunicatorOptions& options) {
  if (options.size == 1) return {std::make_unique<GlooCollectives>(nullptr)};
  try {
    auto context =
        std::make_shared<gloo::rendezvous::Context>(options.rank, options.size);
    context->setTimeout(GlooTimeout(options));
    auto device = gloo::transport::tcp::CreateDevice(options.address.c_str());
    FileStore store(options);
    context->connectFullMesh(store, device);
    return {std::make_unique<GlooCollectives>(std::move(context))};
  } catch (const std::exception& error) {
    return CouldNotMeet(error);
  }
}

}  // namespace gpumemd
