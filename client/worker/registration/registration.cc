#include "gpumemd/registration.h"

#include <algorithm>
#include <cstdio>
#include <iterator>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/memory/fork_guard.h"
#include "client/memory/local_devices.h"
#include "client/worker/registration/agreement.h"
#include "client/worker/registration/log_tap.h"
#include "client/worker/registration/registration_impl.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd {
namespace {

constexpr char kNotRehomed[] = "the pool could not be rehomed";

// Of all communicators, for the report.
Registry& Everything() {
  static auto* const registry = new Registry;
  return *registry;
}

absl::Status CheckRegistrable(const Pool& pool, Device device) {
  const auto refusal = [&](const std::string& words) {
    return absl::FailedPreconditionError("pool " + Quote(pool.name()) + words);
  };
  if (pool.device() != device) {
    return refusal(
        absl::StrFormat(" is on %s and the communicator on %s; use one device",
                        pool.device().ToString(), device.ToString()));
  }
  if (pool.read_only()) {
    return refusal(
        " is open read-only, and NCCL cannot register another process's "
        "memory; open it for writing");
  }
  return pool.asleep() ? refusal(" is asleep; wake it") : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Registration> Registration::Impl::Create(
    const Pool& pool, Collectives& collectives, Device device,
    const RegistrationOptions& options) {
  const std::shared_ptr<Registry> registry = Registry::Of(collectives);
  if (registry == nullptr) {
    return absl::FailedPreconditionError(
        "the communicator has been closed; form the group again");
  }
  if (const auto& beside = options.agreement;
      beside && (beside->rank() != collectives.rank() ||
                 beside->size() != collectives.size())) {
    return absl::InvalidArgumentError(
        "the group for agreement must have the communicator's ranks");
  }
  std::shared_ptr<Impl> shared;
  for (const std::shared_ptr<Impl>& member : registry->Members()) {
    if (shared == nullptr && member->pool_ == pool) {
      shared = member->shared_.lock();
    }
  }
  // A rank that fails here still tells the others.
  absl::Status status = CheckRegistrable(pool, device);
  if (shared == nullptr) {
    shared = Open(std::make_shared<Impl>(pool, collectives, registry, options));
  } else if (shared->options_.symmetric != options.symmetric) {
    status.Update(absl::FailedPreconditionError(absl::StrFormat(
        "pool %s is registered as %s already; deregister it first",
        Quote(pool.name()), options.symmetric ? "plain" : "symmetric")));
  }
  for (const std::shared_ptr<Impl>& other : Everything().Members()) {
    if (shared->RepeatsWindowsOf(*other)) {
      status.Update(absl::FailedPreconditionError(absl::StrFormat(
          "pool %s has windows on this NCCL communicator already, through "
          "another group object; use that one, or deregister it first",
          Quote(pool.name()))));
    }
  }
  std::string obstacle;
  if (status.ok()) status = shared->pool_.Rehome();
  if (absl::IsFailedPrecondition(status) &&
      absl::StrContains(status.message(), "' has readers")) {
    obstacle = MessageOf(std::exchange(status, absl::OkStatus()));
  }
  RETURN_IF_ERROR(shared->Begin(options, status, obstacle));
  return Registration(std::move(shared));
}

Registration::Impl::Impl(Pool pool, Collectives& collectives,
                         std::shared_ptr<Registry> registry,
                         RegistrationOptions options)
    : pool_(std::move(pool)),
      registry_(std::move(registry)),
      options_(std::move(options)),
      comm_(collectives.NcclComm()),
      rank_(collectives.rank()),
      collectives_(&collectives) {}

std::shared_ptr<Registration::Impl> Registration::Impl::Open(
    const std::shared_ptr<Impl>& fresh) {
  Impl* const self = fresh.get();
  std::shared_ptr<void> observing = self->pool_.Observe(
      {.after_map =
           [self](const SegmentView& view) {
             const std::lock_guard lock(self->mutex_);
             Segment last = std::exchange(self->last_unmapped_, {});
             if (last.view.id != view.id) last.failure.clear();
             self->segments_[view.id] = {view, std::move(last.failure)};
           },
       .before_unmap =
           [self](const SegmentView& view) {
             const std::lock_guard lock(self->mutex_);
             if (auto segment = self->segments_.extract(view.id)) {
               self->Withdraw(segment.mapped());
               if (!self->pool_.asleep())
                 self->last_unmapped_ = segment.mapped();
             }
           },
       .after_change = [self] { return self->AfterChange(); },
       .after_failure =
           [self](const absl::Status& failure) { self->AfterFailure(failure); },
       .after_sleep =
           [self](const absl::Status& outcome) {
             return self->AfterSleep(outcome);
           },
       .may_consent = [self] { return self->MayConsent(); }});
  // The registries' pointers outlast it, so that a communicator that closes
  // meanwhile waits for this.
  std::shared_ptr<Impl> shared(
      self, [kept = fresh, observing = std::move(observing)](Impl*) mutable {
        if (const absl::Status status = kept->Close(); !status.ok()) {
          std::fprintf(stderr, "gpumemd %s\n", MessageOf(status).c_str());
        }
        observing.reset();
        kept.reset();
      });
  self->shared_ = shared;
  self->registry_->Add(fresh);
  Everything().Add(fresh);
  return shared;
}

bool Registration::Impl::RepeatsWindowsOf(Impl& other) const {
  if (other.registry_ == registry_ || comm_ == nullptr ||
      other.comm_ != comm_ || other.pool_ != pool_) {
    return false;
  }
  const std::lock_guard lock(other.mutex_);
  return options_.symmetric && other.InStep();
}

absl::Status Registration::Impl::Begin(const RegistrationOptions& options,
                                       absl::Status status,
                                       const std::string& obstacle) {
  const std::lock_guard lock(mutex_);
  if (collectives_ == nullptr) {
    return absl::UnavailableError("the communicator has closed meanwhile");
  }
  if (status.ok()) status = std::exchange(failure_, absl::OkStatus());
  std::vector<Segment*> segments;
  for (auto& [id, segment] : segments_) {
    if (!segment.range) segments.push_back(&segment);
  }
  const auto earlier = std::exchange(left_out_, {});
  status = EnrolTogether(options, segments, std::move(status), obstacle);
  if (!status.ok()) {
    left_out_ = earlier;
    return status;
  }
  for (Segment* segment : segments) segment->failure.clear();
  // It may replace one that has failed.
  if (options.agreement) options_.agreement = options.agreement;
  if (number_ == 0) number_ = registry_->NumberRegistration();
  if (options_.symmetric || collectives_->size() == 1) return status;
  // The ranks' nodes may differ, and any rank's obstacle is returned to all.
  ASSIGN_OR_RETURN(
      const std::string nvls,
      Agree(GroupFor(options_),
            {.obstacle = collectives_->MayUseNvls() ? "NVLS" : ""}));
  nvls_ = comm_ != nullptr && !nvls.empty();
  return status;
}

absl::Status Registration::Impl::AfterChange() {
  const std::lock_guard lock(mutex_);
  if (collectives_ == nullptr || number_ == 0) return absl::OkStatus();
  const bool alone = std::exchange(wakes_alone_, false);
  const std::vector<Segment*> fresh = Unregistered();
  if (fresh.empty()) return absl::OkStatus();
  absl::Status status = std::exchange(failure_, absl::OkStatus());
  for (const Segment* segment : fresh) {
    if (!IsImported(*segment)) continue;
    // Ranks with plain buffers cannot know, and NCCL needs all or none.
    status.Update(absl::FailedPreconditionError(absl::StrFormat(
        "%s; deregister it on every rank before its next collective",
        kNotRehomed)));
  }
  if (alone) {
    status.Update(absl::FailedPreconditionError(
        "it is awake, but the other ranks woke earlier; register it again on "
        "every rank"));
  } else if (options_.symmetric) {
    status = EnrolTogether(options_, fresh, status, "");
  } else {
    for (Segment* segment : fresh) {
      if (status.ok()) status = Enrol(*segment);
    }
  }
  for (Segment* segment : Unregistered()) segment->failure = MessageOf(status);
  return WithContext(status, "cannot register pool " + Quote(pool_.name()));
}

void Registration::Impl::AfterFailure(const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  if (!InStep() || wakes_alone_) return;
  const bool all_failed = ShareFailure(GroupFor(options_), failure);
  wakes_alone_ = !all_failed && pool_.asleep();
}

absl::Status Registration::Impl::AfterSleep(const absl::Status& outcome) {
  const std::lock_guard lock(mutex_);
  if (!SleepsInStep()) return absl::OkStatus();
  return WithContext(
      Agree(GroupFor(options_), {outcome, "puts a pool to sleep"}).status(),
      "pool " + Quote(pool_.name()) + " sleeps on all ranks or on none");
}

absl::Status Registration::Impl::MayConsent() {
  const std::lock_guard lock(mutex_);
  if (!SleepsInStep()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "it is registered %s, so it cannot sleep on one rank; have "
      "every rank put it to sleep, or deregister it",
      options_.symmetric ? "as symmetric" : "on GPUs with NVLS"));
}

bool Registration::Impl::InStep() const {
  return options_.symmetric && collectives_ != nullptr && number_ != 0 &&
         collectives_->size() > 1;
}

bool Registration::Impl::SleepsInStep() const {
  return InStep() || (nvls_ && collectives_ != nullptr);
}

Collectives& Registration::Impl::GroupFor(
    const RegistrationOptions& options) const {
  return options.agreement ? options.agreement->collectives() : *collectives_;
}

std::vector<Registration::Impl::Segment*> Registration::Impl::Unregistered() {
  std::vector<Segment*> segments;
  for (auto& [id, segment] : segments_) {
    if (!segment.range && segment.failure.empty() && !left_out_.contains(id)) {
      segments.push_back(&segment);
    }
  }
  return segments;
}

absl::Status Registration::Impl::EnrolTogether(
    const RegistrationOptions& options, const std::vector<Segment*>& segments,
    absl::Status status, std::string obstacle) {
  Collectives& group = GroupFor(options);
  const auto imported = [&](Segment* segment) { return IsImported(*segment); };
  if (obstacle.empty() && std::ranges::any_of(segments, imported)) {
    obstacle = kNotRehomed;
  }
  ASSIGN_OR_RETURN(obstacle, Agree(group, {std::move(status),
                                           DescribePlan(segments), obstacle}));
  if (!obstacle.empty()) {
    for (const Segment* segment : segments) {
      left_out_[segment->view.id] =
          "NCCL cannot register imported memory, and " + obstacle;
    }
    return absl::OkStatus();
  }
  // All are drawn first, so that a failure leaves the ranks in step.
  for (Segment* segment : segments) {
    if (options_.symmetric) segment->window_number = registry_->NumberWindow();
  }
  absl::Status outcome;
  for (Segment* segment : segments) {
    if (outcome.ok()) outcome = Enrol(*segment);
  }
  const absl::Status together = Agree(group, {outcome}).status();
  if (together.ok()) return absl::OkStatus();
  for (Segment* segment : segments) Withdraw(*segment);
  return outcome.ok() ? together : outcome;
}

absl::Status Registration::Impl::Enrol(Segment& segment) {
  const SegmentView& view = segment.view;
  ASSIGN_OR_RETURN(
      RangeHandle range,
      collectives_->RegisterRange(view.data, view.bytes, options_.symmetric));
  // NCCL declines a window without an error.
  if (range.handle == nullptr && options_.symmetric) {
    ASSIGN_OR_RETURN(range,
                     collectives_->RegisterRange(view.data, view.bytes, false));
  }
  segment.range = range;
  if (comm_ != nullptr) LogTap::Get().Add(RangeOf(segment));
  return absl::OkStatus();
}

void Registration::Impl::Withdraw(Segment& segment) {
  if (segment.range) {
    if (comm_ != nullptr) LogTap::Get().Remove(RangeOf(segment));
    failure_.Update(collectives_->DeregisterRange(*segment.range));
  }
  registry_->Forget(segment.window_number);
  segment = {segment.view, std::move(segment.failure)};
}

absl::Status Registration::Impl::Close() {
  if (getpid() != owner_ || IsExiting()) return absl::OkStatus();
  absl::Status status;
  std::unique_lock lock(mutex_);
  const bool in_use =
      collectives_ != nullptr && comm_ != nullptr && !segments_.empty();
  // Only the communicator's abort ends work that is stuck, and that needs it.
  lock.unlock();
  if (in_use) {
    const absl::StatusOr<LocalDevice*> device = LocalDeviceOf(pool_.device());
    status = device.ok() ? (*device)->Synchronize() : device.status();
  }
  Detach();
  lock.lock();
  status.Update(std::exchange(failure_, absl::OkStatus()));
  return WithContext(status, "cannot deregister pool " + Quote(pool_.name()));
}

void Registration::Impl::Detach() {
  if (getpid() != owner_ || IsExiting()) return;
  const std::lock_guard lock(mutex_);
  for (auto& [id, segment] : segments_) Withdraw(segment);
  collectives_ = nullptr;
}

bool Registration::Impl::IsImported(const Segment& segment) const {
  return segment.view.imported && !pool_.device().is_host();
}

PathTracker::Range Registration::Impl::RangeOf(const Segment& segment) const {
  return {comm_, segment.view.data, segment.view.bytes,
          segment.range && segment.range->window, rank_};
}

std::string Registration::Impl::DescribePlan(
    const std::vector<Segment*>& segments) const {
  const std::string pool =
      number_ == 0 ? "a new pool" : absl::StrFormat("its pool no. %d", number_);
  if (!options_.symmetric) return "registers " + pool + " as plain buffers";
  const std::string sizes =
      absl::StrJoin(segments, ", ", [](std::string* out, Segment* segment) {
        absl::StrAppendFormat(out, "%d", segment->view.bytes >> 20);
      });
  return absl::StrFormat("registers windows of [%s] MiB in %s after %s", sizes,
                         pool, registry_->DescribeWindows());
}

std::vector<BufferReport> Registration::Impl::Report() {
  std::vector<BufferReport> reports;
  if (getpid() != owner_) return reports;
  const std::lock_guard lock(mutex_);
  if (collectives_ == nullptr) return reports;
  for (const auto& [id, segment] : segments_) {
    BufferReport& report =
        reports.emplace_back(BufferReport{.pool = pool_.name(),
                                          .data = segment.view.data,
                                          .bytes = segment.view.bytes,
                                          .path = BufferPath::kUnknown});
    if (!segment.range) {
      const auto why = left_out_.find(id);
      report.reason = why != left_out_.end() ? why->second : segment.failure;
      if (report.reason.empty()) report.reason = "it is being registered";
    } else if (comm_ == nullptr) {
      report.reason = absl::StrFormat(
          "only NCCL registers memory, and the library in use is %s",
          collectives_->Name());
    } else {
      LogTap::Get().Describe(RangeOf(segment), report);
      if (segment.range->handle == nullptr) {
        report.reason = "NCCL declined it; unset NCCL_LOCAL_REGISTER";
      } else if (segment.range->window) {
        report.kind = BufferReport::Kind::kWindow;
      } else {
        report.kind = BufferReport::Kind::kPlain;
        if (options_.symmetric) {
          report.reason =
              "NCCL declined a window, which needs NCCL_WIN_ENABLE and direct "
              "access among the GPUs";
        }
      }
    }
  }
  return reports;
}

std::vector<BufferReport> Registration::Impl::ReportAll() {
  std::vector<BufferReport> all;
  for (const std::shared_ptr<Impl>& member : Everything().Members()) {
    std::ranges::move(member->Report(), std::back_inserter(all));
  }
  return all;
}

Registration::Registration(std::shared_ptr<Impl> impl)
    : impl_(std::move(impl)) {}

absl::StatusOr<Registration> Registration::Create(
    const Pool& pool, const Communicator& communicator,
    const RegistrationOptions& options) {
  return Impl::Create(pool, communicator.collectives(), communicator.device(),
                      options);
}

std::vector<BufferReport> Registration::ReportAll() {
  return Impl::ReportAll();
}

std::vector<BufferReport> Registration::Report() const {
  return impl_ != nullptr ? impl_->Report() : std::vector<BufferReport>();
}

absl::Status Registration::End() {
  const std::shared_ptr<Impl> last = std::move(impl_);
  return last.use_count() == 1 ? last->Close() : absl::OkStatus();
}

}  // namespace gpumemd
