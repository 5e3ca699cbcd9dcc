#include "client/worker/checkpoint/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "platform/status_macros.h"

namespace gpumemd::snapshot {

size_t MaxThreads() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return 16;
  return std::clamp(CPU_COUNT(&cores), 1, 16);
}

absl::Status InParallel(
    uint64_t items, size_t threads,
    absl::FunctionRef<absl::Status(size_t, uint64_t)> work) {
  threads = std::clamp<uint64_t>(items, 1, threads);
  std::atomic<uint64_t> next = 0;
  std::vector<absl::Status> results(threads);
  const auto run = [&](size_t thread) {
    for (uint64_t item = next++; item < items; item = next++) {
      try {
        results[thread] = work(thread, item);
      } catch (const std::exception& error) {
        results[thread] = absl::InternalError(error.what());
      }
      if (!results[thread].ok()) next = items;
    }
  };
  {
    std::vector<std::jthread> others;
    try {
      for (size_t i = 1; i < threads; ++i) others.emplace_back(run, i);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // Fewer threads do the same work.
    }
    run(0);
  }
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::Status Report(const Progress& progress, uint64_t done, uint64_t total) {
  if (!progress || progress(done, total)) return absl::OkStatus();
  return absl::CancelledError("it was cancelled");
}

absl::Status Lanes::Prepare() {
  if (blocks_) return absl::OkStatus();
  while (lanes_.size() < threads_) {
    ASSIGN_OR_RETURN(auto copier, Copier::Create(device_));
    lanes_.push_back({std::move(copier)});
  }
  ASSIGN_OR_RETURN(
      blocks_, lanes_[0].copier->AllocateOnHost(2 * threads_ * block_bytes_));
  for (size_t i = 0; i < threads_; ++i) {
    lanes_[i].block = blocks_.get() + 2 * i * block_bytes_;
    lanes_[i].other_block = lanes_[i].block + block_bytes_;
  }
  return absl::OkStatus();
}

absl::Status Lanes::Run(
    uint64_t items, uint64_t total_bytes, const Progress& progress,
    absl::FunctionRef<absl::StatusOr<uint64_t>(Lane&, uint64_t)> work) {
  RETURN_IF_ERROR(Prepare());
  RETURN_IF_ERROR(Report(progress, 0, total_bytes));
  std::atomic<uint64_t> done = 0;
  absl::Time reported = absl::Now();
  absl::Status status = InParallel(
      items, threads_, [&](size_t thread, uint64_t item) -> absl::Status {
        ASSIGN_OR_RETURN(const uint64_t moved, work(lanes_[thread], item));
        done += moved;
        if (thread != 0 || absl::Now() - reported < absl::Milliseconds(100)) {
          return absl::OkStatus();
        }
        reported = absl::Now();
        return Report(progress, done, total_bytes);
      });
  for (const Lane& lane : lanes_) status.Update(lane.copier->Wait());
  RETURN_IF_ERROR(status);
  return Report(progress, total_bytes, total_bytes);
}

}  // namespace gpumemd::snapshot
