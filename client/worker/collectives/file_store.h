#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_FILE_STORE_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_FILE_STORE_H_

#include <gloo/rendezvous/file_store.h>

#include <chrono>
#include <exception>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "gpumemd/communicator.h"

namespace gpumemd {

// Gloo adds its timeout to a clock, so "for ever" must not overflow that.
inline std::chrono::milliseconds GlooTimeout(
    const CommunicatorOptions& options) {
  return absl::ToChronoMilliseconds(
      std::min(absl::Ceil(options.timeout, absl::Milliseconds(1)),
               absl::Hours(24 * 20)));
}

// Where the ranks of either library meet: Gloo's store, with our timeout.
class FileStore final : public gloo::rendezvous::FileStore {
 public:
  explicit FileStore(const CommunicatorOptions& options)
      : gloo::rendezvous::FileStore(options.rendezvous_directory),
        timeout_(GlooTimeout(options)) {}

  std::vector<char> get(const std::string& key) override {
    wait({key}, timeout_);
    return gloo::rendezvous::FileStore::get(key);
  }

 private:
  std::chrono::milliseconds timeout_;
};

inline absl::Status CouldNotMeet(const std::exception& error) {
  return absl::UnavailableError(absl::StrCat(
      "the ranks could not meet (", error.what(),
      "); check that all were started, with one rendezvous directory that no "
      "earlier group has used"));
}

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_FILE_STORE_H_
