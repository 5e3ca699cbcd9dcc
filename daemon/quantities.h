#ifndef GPUMEMD_DAEMON_QUANTITIES_H_
#define GPUMEMD_DAEMON_QUANTITIES_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "daemon/ledger/policy.h"

// Sizes and durations as people write them. Case and spaces do not matter.
// Errors are INVALID_ARGUMENT, quote the text, and show a form that works.
namespace gpumemd {

// Such as "8GiB", "512Mi", "8 gb", "1.5G", "4096" or "50%". A unit with an "i"
// counts in powers of 1,024, and one without in powers of 1,000.
absl::StatusOr<Size> ParseSize(std::string_view text);

// Exact: ParseSize reads it back.
std::string FormatSize(const Size& size);

// Such as "200ms", "10m", "1h30m" or "2 days". "never" is infinite.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_QUANTITIES_H_
