#ifndef GPUMEMD_CLIENT_WORKER_RESUME_COPY_LIST_H_
#define GPUMEMD_CLIENT_WORKER_RESUME_COPY_LIST_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/tensor.h"
#include "platform/status_macros.h"

namespace gpumemd {

// Copies between many tensors, planned once and run by one launch.
class CopyList {
 public:
  // With no sources, it fills the destinations with zeros.
  static absl::StatusOr<CopyList> Create(Backend& backend,
                                         std::span<const Tensor> destinations,
                                         std::span<const Tensor> sources,
                                         Stream stream) {
    constexpr uint64_t kPiece = 128 << 10;
    std::vector<kernels::CopyRange> ranges;
    for (size_t i = 0; i < destinations.size(); ++i) {
      const uint64_t bytes = destinations[i].bytes();
      for (uint64_t at = 0; at < bytes; at += kPiece) {
        ranges.push_back({static_cast<char*>(destinations[i].data()) + at,
                          sources.empty()
                              ? nullptr
                              : static_cast<char*>(sources[i].data()) + at,
                          std::min(kPiece, bytes - at)});
      }
    }
    CopyList list;
    if (ranges.empty()) return list;
    const std::string_view table = AsBytes<kernels::CopyRange>(ranges);
    ASSIGN_OR_RETURN(list.ranges_, backend.Allocate(table.size()));
    RETURN_IF_ERROR(backend.Write(list.ranges_.get(), table, stream));
    list.count_ = static_cast<uint32_t>(ranges.size());
    return list;
  }

  absl::Status Launch(const Backend& backend, kernels::Gate gate,
                      Stream stream) const {
    return backend.kernels().Copy(
        reinterpret_cast<const kernels::CopyRange*>(ranges_.get()), count_,
        gate, stream);
  }

 private:
  Scratch ranges_;
  uint32_t count_ = 0;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_RESUME_COPY_LIST_H_
