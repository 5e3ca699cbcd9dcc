#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_MEETING_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_MEETING_H_

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gpumemd/communicator.h"
#include "platform/unique_fd.h"

namespace gpumemd {

// How ranks first reach one another: each holds a TCP connection to rank 0 for
// as long as it takes to swap addresses. Rank 0 stops listening before it
// admits anyone, so the next group can use the same place at once.
class Meeting {
 public:
  // Returns once all ranks are there.
  static absl::StatusOr<Meeting> Attend(const CommunicatorOptions& options);

  // The address at which the others can reach this rank.
  const std::string& address() const { return address_; }

  // Hands `outgoing[i]` to rank i, and returns what each had for this one.
  absl::StatusOr<std::vector<std::string>> Swap(
      const std::vector<std::string>& outgoing);

 private:
  explicit Meeting(const CommunicatorOptions& options)
      : rank_(options.rank),
        size_(options.size),
        timeout_(options.timeout),
        on_wait_(options.on_wait) {}

  // CANCELLED if the caller has had enough.
  absl::Status KeepWaiting() const;

  absl::Status Host(const CommunicatorOptions& options);
  absl::Status Gather(int listener, const std::string& greeting,
                      const std::string& secret);
  absl::Status Visit(const CommunicatorOptions& options);

  int rank_;
  int size_;
  absl::Duration timeout_;
  std::function<bool(std::string_view)> on_wait_;
  absl::Time start_ = absl::Now();
  std::string address_;
  // On rank 0, one for each rank; elsewhere, the one to rank 0.
  std::vector<UniqueFd> links_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_MEETING_H_
