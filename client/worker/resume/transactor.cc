#include "client/worker/resume/transactor.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "platform/status_macros.h"

namespace gpumemd {

using Mask = OptimizerRecord::Mask;

absl::StatusOr<Transactor::Backends> Transactor::Backends::Create(
    Device device, size_t optimizers) {
  Backends backends;
  ASSIGN_OR_RETURN(backends.run, Backend::Create(device));
  backends.optimizers.resize(optimizers);
  for (std::unique_ptr<Backend>& backend : backends.optimizers) {
    ASSIGN_OR_RETURN(backend, Backend::Create(device));
  }
  return backends;
}

Transactor::Transactor(Pool pool, RunLayout layout,
                       std::unique_ptr<Backend> backend)
    : pool_(std::move(pool)),
      layout_(std::move(layout)),
      backend_(std::move(backend)) {}

absl::StatusOr<std::unique_ptr<Transactor>> Transactor::Create(
    Pool pool, RunLayout layout, Backends backends, Stream stream) {
  std::unique_ptr<Transactor> self(new Transactor(
      std::move(pool), std::move(layout), std::move(backends.run)));
  const RunLayout& mapped = self->layout_;
  for (size_t i = 0; i < mapped.optimizers.size(); ++i) {
    ASSIGN_OR_RETURN(StepPlan plan,
                     StepPlan::Create(std::move(backends.optimizers[i]),
                                      mapped.optimizers[i].rule,
                                      mapped.optimizers[i].parameters,
                                      mapped.optimizers[i].journal, stream));
    auto optimizer = std::make_shared<FusedOptimizer::Impl>(std::move(plan));
    optimizer->pool = self->pool_;
    optimizer->mode = FusedOptimizer::Impl::Mode::kStaged;
    self->optimizers_.push_back(std::move(optimizer));
  }
  Backend& backend = *self->backend_;
  for (size_t slot = 0; slot < 2; ++slot) {
    const std::vector<Tensor>& shadows = mapped.shadows[slot];
    ASSIGN_OR_RETURN(
        self->save_buffers_[slot],
        CopyList::Create(backend, shadows, mapped.buffers, stream));
    ASSIGN_OR_RETURN(
        self->restore_buffers_[slot],
        CopyList::Create(backend, mapped.buffers, shadows, stream));
  }
  ASSIGN_OR_RETURN(self->clear_gradients_,
                   CopyList::Create(backend, mapped.gradients, {}, stream));
  return self;
}

Transactor::~Transactor() {
  for (const auto& optimizer : optimizers_) {
    optimizer->mode = FusedOptimizer::Impl::Mode::kRunEnded;
    optimizer->gate_after_collective = nullptr;
  }
}

absl::Status Transactor::Join(const Ranks& ranks, Stream stream) {
  if (ranks.size() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(election_, Election::Create(*backend_, ranks, stream));
  ASSIGN_OR_RETURN(record_staging_,
                   backend_->Allocate(layout_.records[0].bytes()));
  for (const auto& optimizer : optimizers_) {
    optimizer->plan.set_gate(gate());
    optimizer->gate_after_collective = [this](Stream on) {
      return election_->GateAfterCollective(on);
    };
  }
  return absl::OkStatus();
}

bool Transactor::StagesPoolGradients() const {
  for (const auto& optimizer : optimizers_) {
    const std::optional<CheckedStep>& step = optimizer->staged.step;
    for (size_t i = 0; step && i < step->tensors.size(); ++i) {
      const Parameter& parameter = optimizer->plan.parameters()[i];
      if (parameter.size > 0 &&
          step->tensors[i].gradient == parameter.gradient) {
        return true;
      }
    }
  }
  return false;
}

bool Transactor::HasStagedWork() const {
  return !loss_scales_.empty() ||
         std::ranges::any_of(optimizers_, [](const auto& optimizer) {
           return !optimizer->staged.empty();
         });
}

absl::Status Transactor::RefuseCapture(Stream stream) {
  ASSIGN_OR_RETURN(const bool capturing, backend_->Capturing(stream));
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a commit cannot be captured in a CUDA graph; capture forward and "
      "backward, and step and commit outside the graph");
}

absl::Status Transactor::Commit(uint64_t sequence, std::string_view state,
                                Stream stream) {
  Record record = {
      .sequence = sequence, .time = absl::Now(), .state = std::string(state)};
  for (const auto& optimizer : optimizers_) {
    OptimizerRecord& entry = record.optimizers.emplace_back();
    entry.stepped = optimizer->staged.step.has_value();
    for (const Parameter& parameter : optimizer->plan.parameters()) {
      entry.masks.push_back(parameter.masked ? Mask::kKept : Mask::kNone);
    }
    for (const auto& [index, mask] : optimizer->staged.masks) {
      entry.masks[index] = mask != nullptr ? Mask::kNew : Mask::kNone;
    }
  }
  // No gate stops the caller's next backward from overwriting those.
  const bool waits = election_ && StagesPoolGradients();
  RETURN_IF_ERROR(Settle(stream));
  RETURN_IF_ERROR(Prepare(record, stream));
  RETURN_IF_ERROR(election_
                      ? election_->Decide(layout_.control, sequence, stream)
                      : Store(&Control::decided, sequence, stream));
  if (waits) RETURN_IF_ERROR(election_->Synchronize(stream));
  RETURN_IF_ERROR(CarryOut(record, stream));
  last_record_ = std::move(record);
  if (election_) RETURN_IF_ERROR(election_->status());
  for (const auto& optimizer : optimizers_) {
    if (optimizer->after_commit)
      RETURN_IF_ERROR(optimizer->after_commit(stream));
    optimizer->begun = true;
  }
  return absl::OkStatus();
}

absl::Status Transactor::KeepRecord(const Record& record, Stream stream) {
  void* slot = layout_.records[record.sequence % 2].data();
  if (!election_) return UploadRecord(*backend_, record, slot, stream).status();
  // No gate stops a copy engine.
  char* staging = record_staging_.get();
  ASSIGN_OR_RETURN(const uint64_t bytes,
                   UploadRecord(*backend_, record, staging, stream));
  return backend_->kernels().CopyOne({slot, staging, bytes}, gate(), stream);
}

absl::Status Transactor::Prepare(const Record& record, Stream stream) {
  const size_t slot = record.sequence % 2;
  RETURN_IF_ERROR(KeepRecord(record, stream));
  for (size_t i = 0; i < optimizers_.size(); ++i) {
    StepPlan& plan = optimizers_[i]->plan;
    StagedWork work = std::exchange(optimizers_[i]->staged, {});
    if (work.step) RETURN_IF_ERROR(plan.Decide(*work.step, stream));
    for (const auto& [index, mask] : work.masks) {
      if (mask == nullptr) continue;
      RETURN_IF_ERROR(backend_->kernels().CopyOne(
          {layout_.optimizers[i].next_masks[index], mask,
           UnpaddedMaskBytes(plan.parameters()[index].size)},
          gate(), stream));
    }
  }
  for (const auto& [state, options] : std::exchange(loss_scales_, {})) {
    RETURN_IF_ERROR(
        backend_->kernels().UpdateLossScale(state, options, stream));
  }
  return save_buffers_[slot].Launch(*backend_, gate(), stream);
}

absl::Status Transactor::CarryOut(const Record& record, Stream stream) {
  for (size_t i = 0; i < optimizers_.size(); ++i) {
    const OptimizerRecord& entry = record.optimizers[i];
    StepPlan& plan = optimizers_[i]->plan;
    if (entry.stepped) RETURN_IF_ERROR(plan.Update(stream));
    for (size_t j = 0; j < entry.masks.size(); ++j) {
      if (entry.masks[j] == Mask::kKept) continue;
      const uint8_t* next = layout_.optimizers[i].next_masks[j];
      RETURN_IF_ERROR(plan.SetMask(
          j, entry.masks[j] == Mask::kNew ? next : nullptr, stream));
    }
  }
  return Store(&Control::committed, record.sequence, stream);
}

absl::Status Transactor::Recover(const Control& found, const Record& record,
                                 Stream stream) {
  if (found.committed < record.sequence) {
    RETURN_IF_ERROR(Store(&Control::decided, record.sequence, stream));
    // All replays come first, since the optimizers share the log.
    for (const auto& optimizer : optimizers_) {
      RETURN_IF_ERROR(optimizer->plan.Replay(stream));
    }
    RETURN_IF_ERROR(CarryOut(record, stream));
  }
  for (size_t i = 0; i < optimizers_.size(); ++i) {
    const std::vector<Mask>& masks = record.optimizers[i].masks;
    for (size_t j = 0; j < masks.size(); ++j) {
      optimizers_[i]->plan.set_masked(j, masks[j] != Mask::kNone);
    }
    optimizers_[i]->begun = true;
  }
  last_record_ = record;
  RETURN_IF_ERROR(
      restore_buffers_[record.sequence % 2].Launch(*backend_, gate(), stream));
  return ClearGradients(stream);
}

absl::Status Transactor::ClearGradients(Stream stream) const {
  return clear_gradients_.Launch(*backend_, gate(), stream);
}

absl::Status Transactor::Store(uint64_t Control::* word, uint64_t value,
                               Stream stream) const {
  uint64_t* address = &(layout_.control->*word);
  return election_ ? election_->Store(address, value, stream)
                   : backend_->kernels().StoreWord(address, value, stream);
}

absl::Status Transactor::Settle(Stream stream) {
  for (const auto& optimizer : optimizers_) {
    if (optimizer->before_commit)
      RETURN_IF_ERROR(optimizer->before_commit(stream));
  }
  return absl::OkStatus();
}

absl::Status Transactor::Synchronize(Stream stream) {
  return election_ ? election_->Synchronize(stream)
                   : backend_->Synchronize(stream);
}

}  // namespace gpumemd
