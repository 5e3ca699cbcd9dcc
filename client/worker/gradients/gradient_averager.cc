#include "gpumemd/gradient_averager.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/worker/backend/backend.h"
#include "client/worker/gradients/agreement.h"
#include "client/worker/gradients/bucket_plan.h"
#include "client/worker/gradients/pack.h"
#include "client/worker/gradients/side_stream.h"
#include "gpumemd/registration.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {

class GradientAverager::Impl {
 public:
  Impl(Communicator group, std::span<const GradientSpec> specs,
       AveragerOptions options)
      : group_(std::move(group)),
        specs_(specs.begin(), specs.end()),
        options_(std::move(options)),
        exact_means_(group_.backend() == "Gloo") {}

  // What a rank does by itself.
  absl::Status Prepare(Stream stream) {
    ASSIGN_OR_RETURN(plan_, BucketPlan::Make(group_.size(), specs_, options_));
    ASSIGN_OR_RETURN(backend_, Backend::Create(group_.device()));
    ASSIGN_OR_RETURN(flags_, backend_->Allocate(3 * specs_.size() + 1));
    ASSIGN_OR_RETURN(side_, SideStream::Create(group_.device()));
    if (options_.pool && options_.pool->device() != group_.device()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the buckets' pool is on ", options_.pool->device().ToString(),
          " and the gradients on ", group_.device().ToString(),
          "; use one device"));
    }
    if (options_.pool) return absl::OkStatus();
    if (options_.memory == nullptr) {
      ASSIGN_OR_RETURN(memory_, backend_->Allocate(plan_.bytes));
    } else if (reinterpret_cast<uintptr_t>(options_.memory) % 16 == 0) {
      memory_ = Scratch(static_cast<char*>(options_.memory), [](char*) {});
    } else {
      return absl::InvalidArgumentError(
          "align the buckets' memory to 16 bytes");
    }
    return Clear(stream);
  }

  // Collective, since a symmetric pool's allocations are.
  absl::Status MoveIntoPool(Stream stream) {
    Pool& pool = *options_.pool;
    ASSIGN_OR_RETURN(
        registration_,
        Registration::Create(pool, group_, {.symmetric = options_.symmetric}));
    const absl::StatusOr<void*> block = pool.Allocate(plan_.bytes, stream);
    if (block.ok()) {
      memory_ = Scratch(static_cast<char*>(*block), [pool](char* data) mutable {
        pool.Free(data).IgnoreError();
      });
    }
    return AgreeOnGradients(group_, {}, options_,
                            block.ok() ? Clear(stream) : block.status());
  }

  void* Home(size_t index) const {
    if (index >= specs_.size()) return nullptr;
    return BucketOf(index).wire == specs_[index].dtype ? Place(index) : nullptr;
  }
  size_t started() const { return started_; }
  size_t buckets() const { return plan_.buckets.size(); }

  absl::Status Ready(size_t index, void* gradient, Stream stream) {
    if (index >= specs_.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "there is no gradient ", index, " among ", specs_.size()));
    }
    const size_t bucket = plan_.places[index].bucket;
    if (bucket < started_) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the gradient of ", Quote(specs_[index].name),
          " changed after its bucket had been sent; checkpoint with "
          "use_reentrant=False, or turn overlap off"));
    }
    gradients_[index] = gradient;
    if (!ready_[index]) ++ready_members_[bucket];
    ready_[index] = true;
    if (std::ranges::count(producers_, stream) == 0)
      producers_.push_back(stream);
    size_t end = started_;
    while (end < buckets() &&
           ready_members_[end] == plan_.buckets[end].members.size()) {
      ++end;
    }
    if (end == started_) return absl::OkStatus();
    RETURN_IF_ERROR(FollowProducers());
    return ReduceUpTo(end, side_->get());
  }

  absl::StatusOr<std::vector<size_t>> Finish(std::span<void* const> gradients,
                                             Stream stream) {
    RETURN_IF_ERROR(CheckCount(gradients));
    for (size_t i = 0; i < specs_.size(); ++i) {
      if (plan_.places[i].bucket >= started_) gradients_[i] = gradients[i];
    }
    absl::Status status = Rejoin(stream);
    if (status.ok()) status = ReduceUpTo(buckets(), stream);
    if (status.ok()) status = Unpack(stream);
    auto wanted = status.ok() ? FindWanted(stream) : status;
    StartRound();
    return wanted;
  }

  absl::Status Fetch(std::span<void* const> gradients, Stream stream) {
    RETURN_IF_ERROR(CheckCount(gradients));
    std::vector<kernels::PackRange> ranges;
    for (size_t i = 0; i < specs_.size(); ++i) {
      if (gradients[i] == nullptr) continue;
      ranges.push_back(Outward(i, gradients[i]));
      if (Stays(i)) ranges.back().divisor = 1;  // Finish has divided it.
    }
    return Copy(ranges, stream);
  }

  absl::Status Cancel(Stream stream) {
    const absl::Status status = Rejoin(stream);
    StartRound();
    return status;
  }

 private:
  using Bucket = BucketPlan::Bucket;

  // Padding is zeros, and stays so.
  absl::Status Clear(Stream stream) {
    StartRound();
    RETURN_IF_ERROR(backend_->Zero(memory_.get(), plan_.bytes, stream));
    RETURN_IF_ERROR(
        backend_->Write(flags_.get(), std::string(specs_.size(), 1), stream));
    return backend_->Synchronize(stream);
  }

  void StartRound() {
    started_ = 0;
    gradients_.assign(specs_.size(), nullptr);
    ready_.assign(specs_.size(), false);
    ready_members_.assign(buckets(), 0);
    producers_.clear();
  }

  absl::Status CheckCount(std::span<void* const> gradients) const {
    if (gradients.size() == specs_.size()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "got ", gradients.size(), " gradients, and was planned for ",
        specs_.size(), "; give null for each that is missing"));
  }

  absl::Status FollowProducers() {
    for (Stream producer : std::exchange(producers_, {})) {
      RETURN_IF_ERROR(side_->Follow(producer));
    }
    return absl::OkStatus();
  }

  // Has `stream` wait for all that this round has used.
  absl::Status Rejoin(Stream stream) {
    if (options_.pool) {
      RETURN_IF_ERROR(options_.pool->RecordStream(memory_.get(), stream));
    }
    std::erase(producers_, stream);
    if (started_ == 0 && producers_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(FollowProducers());
    return side_->Join(stream);
  }

  char* At(uint64_t offset) const { return memory_.get() + offset; }
  char* Place(size_t index) const { return At(plan_.places[index].offset); }
  const Bucket& BucketOf(size_t index) const {
    return plan_.buckets[plan_.places[index].bucket];
  }
  bool Stays(size_t index) const {
    return options_.keep_in_buckets && Home(index) != nullptr;
  }

  // Our Gloo reduces in float64, so its mean needs no help below that.
  bool LibraryAverages(const Bucket& bucket) const {
    return exact_means_ && bucket.wire != DType::kFloat64;
  }

  // What a bucket's values are divided by on the way in, and on the way out.
  std::pair<float, float> Divisors(const Bucket& bucket) const {
    if (LibraryAverages(bucket) || bucket.averaging == Averaging::kExchange) {
      return {1, 1};
    }
    const auto ranks = static_cast<uint32_t>(group_.size());
    const auto first = static_cast<float>(
        bucket.averaging == Averaging::kScaleFirst ? std::bit_ceil(ranks) : 1);
    return {first, static_cast<float>(ranks) / first};
  }

  kernels::PackRange Inward(size_t index) const {
    return {.destination = Place(index),
            .source = gradients_[index],
            .count = specs_[index].count,
            .destination_type = *PackTypeOf(BucketOf(index).wire),
            .source_type = *PackTypeOf(specs_[index].dtype),
            .divisor = Divisors(BucketOf(index)).first};
  }

  kernels::PackRange Outward(size_t index, void* gradient) const {
    return {.destination = gradient,
            .source = Place(index),
            .count = specs_[index].count,
            .destination_type = *PackTypeOf(specs_[index].dtype),
            .source_type = *PackTypeOf(BucketOf(index).wire),
            .divisor = Divisors(BucketOf(index)).second};
  }

  absl::Status Copy(std::span<const kernels::PackRange> ranges, Stream stream) {
    if (options_.batched_copy) return Pack(group_.device(), ranges, stream);
    for (const kernels::PackRange& range : ranges) {
      RETURN_IF_ERROR(Pack(group_.device(), {&range, 1}, stream));
    }
    return absl::OkStatus();
  }

  absl::Status ReduceUpTo(size_t end, Stream stream) {
    const size_t first = std::exchange(started_, end);
    const auto due = std::span(plan_.buckets).subspan(first, end - first);
    std::vector<kernels::PackRange> ranges;
    for (const Bucket& bucket : due) {
      for (const size_t member : bucket.members)
        ranges.push_back(Inward(member));
    }
    RETURN_IF_ERROR(Copy(ranges, stream));
    for (const Bucket& bucket : due) RETURN_IF_ERROR(Reduce(bucket, stream));
    return absl::OkStatus();
  }

  // Not before backward has ended: a gradient may be a view of memory that
  // backward has yet to read.
  absl::Status Unpack(Stream stream) {
    std::vector<kernels::PackRange> ranges;
    for (size_t i = 0; i < specs_.size(); ++i) {
      void* target = Stays(i) ? Place(i) : gradients_[i];
      if (target != nullptr) ranges.push_back(Outward(i, target));
    }
    return Copy(ranges, stream);
  }

  absl::Status Reduce(const Bucket& bucket, Stream stream) {
    if (group_.size() == 1) return group_.status();
    char* data = At(bucket.offset);
    const bool mean = LibraryAverages(bucket);
    if (mean || bucket.averaging != Averaging::kExchange) {
      return group_.AllReduce(data, data, bucket.count, bucket.wire,
                              mean ? ReduceOp::kMean : ReduceOp::kSum, stream);
    }
    const uint64_t share = bucket.count / group_.size();
    char* copies = At(plan_.exchange_offset);
    char* own = data + group_.rank() * share * DTypeSize(bucket.wire);
    RETURN_IF_ERROR(group_.AllToAll(data, copies, share, bucket.wire, stream));
    RETURN_IF_ERROR(
        MeanOfRows(group_.device(), copies, group_.size(), share, own, stream));
    return group_.AllGather(own, data, share, bucket.wire, stream);
  }

  // Every rank says which gradients it has; only one that lacks some listens.
  absl::StatusOr<std::vector<size_t>> FindWanted(Stream stream) {
    std::vector<size_t> wanted;
    if (group_.size() == 1) return wanted;
    std::string have(specs_.size(), 1);
    for (size_t i = 0; i < specs_.size(); ++i) {
      if (gradients_[i] != nullptr || specs_[i].count == 0) continue;
      have[i] = 0;
      wanted.push_back(i);
    }
    char* own = flags_.get() + (wanted.empty() ? 0 : specs_.size());
    char* any = flags_.get() + 2 * specs_.size();
    if (!wanted.empty()) RETURN_IF_ERROR(backend_->Write(own, have, stream));
    RETURN_IF_ERROR(group_.AllReduce(own, any, have.size(), DType::kUInt8,
                                     ReduceOp::kMax, stream));
    if (wanted.empty()) return wanted;
    RETURN_IF_ERROR(group_.Synchronize(stream));
    RETURN_IF_ERROR(backend_->Read(have.data(), any, have.size(), stream));
    std::erase_if(wanted, [&have](size_t i) { return have[i] == 0; });
    return wanted;
  }

  Communicator group_;
  const std::vector<GradientSpec> specs_;
  AveragerOptions options_;
  const bool exact_means_;
  BucketPlan plan_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<SideStream> side_;
  std::optional<Registration> registration_;
  Scratch memory_;
  // Three rows, with a byte for each gradient: ones; whether this rank has it;
  // whether any has. Ranks send different rows, which no window would allow.
  Scratch flags_;

  // The round in progress.
  size_t started_ = 0;
  std::vector<void*> gradients_;
  std::vector<bool> ready_;
  std::vector<size_t> ready_members_;
  std::vector<Stream> producers_;  // That the side stream has yet to follow.
};

absl::StatusOr<uint64_t> GradientAverager::BytesNeeded(
    int ranks, std::span<const GradientSpec> specs,
    const AveragerOptions& options) {
  ASSIGN_OR_RETURN(const auto plan, BucketPlan::Make(ranks, specs, options));
  return plan.bytes;
}

absl::StatusOr<GradientAverager> GradientAverager::Create(
    const Communicator& communicator, std::span<const GradientSpec> specs,
    const AveragerOptions& options, Stream stream) {
  auto impl = std::make_unique<Impl>(communicator, specs, options);
  RETURN_IF_ERROR(
      AgreeOnGradients(communicator, specs, options, impl->Prepare(stream)));
  if (options.pool) RETURN_IF_ERROR(impl->MoveIntoPool(stream));
  return GradientAverager(std::move(impl));
}

GradientAverager::GradientAverager(std::unique_ptr<Impl> impl)
    : impl_(std::move(impl)) {}
GradientAverager::GradientAverager(GradientAverager&&) noexcept = default;
GradientAverager& GradientAverager::operator=(GradientAverager&&) noexcept =
    default;
GradientAverager::~GradientAverager() = default;

void* GradientAverager::Home(size_t index) const { return impl_->Home(index); }
size_t GradientAverager::started_buckets() const { return impl_->started(); }
size_t GradientAverager::buckets() const { return impl_->buckets(); }

absl::Status GradientAverager::Ready(size_t index, void* gradient,
                                     Stream stream) {
  return impl_->Ready(index, gradient, stream);
}

absl::StatusOr<std::vector<size_t>> GradientAverager::Finish(
    std::span<void* const> gradients, Stream stream) {
  return impl_->Finish(gradients, stream);
}

absl::Status GradientAverager::Fetch(std::span<void* const> gradients,
                                     Stream stream) {
  return impl_->Fetch(gradients, stream);
}

absl::Status GradientAverager::Cancel(Stream stream) {
  return impl_->Cancel(stream);
}

}  // namespace gpumemd
