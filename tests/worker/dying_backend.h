#ifndef GPUMEMD_TESTS_WORKER_DYING_BACKEND_H_
#define GPUMEMD_TESTS_WORKER_DYING_BACKEND_H_

#include <memory>
#include <utility>

#include "client/worker/backend/backend.h"

namespace gpumemd {

// A real back end that does nothing once `calls_left` of its writes and
// launches have run, as if the process had died there.
class DyingBackend final : public Backend, kernels::Kernels {
 public:
  DyingBackend(std::unique_ptr<Backend> real, int& calls_left)
      : real_(std::move(real)), calls_left_(calls_left) {}

  const Kernels& kernels() const override { return *this; }
  absl::StatusOr<Scratch> Allocate(uint64_t bytes) override {
    return real_->Allocate(bytes);
  }
  absl::StatusOr<Scratch> AllocateShared(uint64_t bytes) override {
    return real_->AllocateShared(bytes);
  }
  absl::Status Read(void* destination, const void* source, uint64_t bytes,
                    Stream stream) override {
    return real_->Read(destination, source, bytes, stream);
  }
  absl::Status Synchronize(Stream stream) override {
    return real_->Synchronize(stream);
  }

  absl::Status Zero(void* memory, uint64_t bytes, Stream stream) override {
    return Call(*real_, &Backend::Zero, memory, bytes, stream);
  }
  absl::Status Upload(void* destination,
                      std::initializer_list<std::string_view> pieces,
                      Stream stream) override {
    return Call(*real_, &Backend::Upload, destination, pieces, stream);
  }
  absl::Status Write(void* destination, std::string_view bytes,
                     Stream stream) override {
    return Call(*real_, &Backend::Write, destination, bytes, stream);
  }
  absl::Status Copy(void* destination, const void* source, uint64_t bytes,
                    Stream stream) override {
    return Call(*real_, &Backend::Copy, destination, source, bytes, stream);
  }

 private:
  absl::Status Run(kernels::Pass pass, const kernels::Step& step,
                   Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Run, pass, step, stream);
  }
  absl::Status Update(const kernels::Step& step, const kernels::RedoLog& log,
                      Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Update, step, log, stream);
  }
  absl::Status Replay(const kernels::Step& step, const kernels::RedoLog& log,
                      Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Replay, step, log, stream);
  }
  absl::Status SetMask(const kernels::TensorEntry& tensor, const uint8_t* mask,
                       kernels::Gate gate, Stream stream) const override {
    return Call(real_->kernels(), &Kernels::SetMask, tensor, mask, gate,
                stream);
  }
  absl::Status Axpby(const kernels::Step& sizes,
                     const kernels::AxpbyInput& input,
                     Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Axpby, sizes, input, stream);
  }
  absl::Status UpdateLossScale(kernels::LossScale* state,
                               const kernels::LossScaleOptions& options,
                               Stream stream) const override {
    return Call(real_->kernels(), &Kernels::UpdateLossScale, state, options,
                stream);
  }
  absl::Status Copy(const kernels::CopyRange* ranges, uint32_t count,
                    kernels::Gate gate, Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Copy, ranges, count, gate, stream);
  }
  absl::Status CopyOne(const kernels::CopyRange& range, kernels::Gate gate,
                       Stream stream) const override {
    return Call(real_->kernels(), &Kernels::CopyOne, range, gate, stream);
  }
  absl::Status Vote(const kernels::Tally& tally, Stream stream) const override {
    return Call(real_->kernels(), &Kernels::Vote, tally, stream);
  }
  absl::Status StoreWord(uint64_t* word, uint64_t value,
                         Stream stream) const override {
    return Call(real_->kernels(), &Kernels::StoreWord, word, value, stream);
  }

  template <typename Target, typename Method, typename... Arguments>
  absl::Status Call(Target& target, Method method,
                    const Arguments&... arguments) const {
    if (calls_left_-- <= 0) return absl::AbortedError("the process has died");
    return (target.*method)(arguments...);
  }

  std::unique_ptr<Backend> real_;
  int& calls_left_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_TESTS_WORKER_DYING_BACKEND_H_
