#ifndef GPUMEMD_CLIENT_MEMORY_SEGMENT_TABLE_H_
#define GPUMEMD_CLIENT_MEMORY_SEGMENT_TABLE_H_

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "client/memory/caching_allocator.h"
#include "client/memory/connection.h"
#include "gpumemd/pool.h"
#include "gpumemd/v1/resources.pb.h"
#include "platform/local_device.h"

namespace gpumemd {

// The segments of one lease, and where this process has mapped them. Before it
// unmaps any, it waits for the device. Thread-safe.
class SegmentTable final : public SegmentSource {
 public:
  using ObserverId = std::list<SegmentObserver>::iterator;

  SegmentTable(Connection& connection, LocalDevice& device, uint64_t lease,
               bool read_only, bool adopt)
      : connection_(connection),
        device_(device),
        lease_(lease),
        read_only_(read_only),
        adopt_(adopt) {}
  ~SegmentTable() override { UnmapAll().IgnoreError(); }

  absl::StatusOr<Extent> Create(uint64_t bytes) override;
  absl::Status Delete(uint64_t id) override;

  // Gives addresses to those that are new, and maps them unless asleep.
  absl::Status Import(
      const google::protobuf::RepeatedPtrField<v1::Segment>& segments);
  // It must be in the table.
  SegmentView View(uint64_t id) const;

  // Keeps the addresses. Even if the wait for the device fails, all is
  // unmapped.
  absl::Status UnmapAll();
  // All or nothing.
  absl::Status MapAll();
  absl::Status Rehome();
  absl::Status MakeReadOnly();

  ObserverId AddObserver(SegmentObserver observer);
  void RemoveObserver(ObserverId observer);

 private:
  struct Entry {
    std::unique_ptr<Region> region;
    bool mapped = false;
    bool imported = true;

    SegmentView view() const {
      return {region->data(), region->bytes(), imported};
    }
  };

  // These need `mutex_`.
  absl::Status Add(const v1::Segment& segment);
  absl::Status MapMissing();
  absl::Status MapFetched(std::span<const uint64_t> ids);
  absl::Status Map(Entry& entry, const UniqueFd& descriptor);
  // For a reply with the descriptors of that many segments.
  absl::StatusOr<Received<v1::ControlReply>> Exchange(
      const v1::ControlRequest& request, size_t segments);
  absl::StatusOr<uint64_t> CreateGranted(uint64_t bytes);
  absl::StatusOr<uint64_t> CreateAdopted(uint64_t bytes);
  absl::StatusOr<uint64_t> HandOver(const LocalDevice::Allocation& memory,
                                    uint64_t replaces);
  absl::Status CheckQuota(uint64_t bytes, uint64_t replaces);
  absl::Status Release(uint64_t id);
  void MarkMapped(Entry& entry, bool imported);
  void Unmap(Entry& entry);

  Connection& connection_;
  LocalDevice& device_;
  const uint64_t lease_;
  mutable std::mutex mutex_;
  bool read_only_;
  const bool adopt_;
  bool asleep_ = false;
  std::map<uint64_t, Entry> entries_;
  std::vector<uint64_t> unmapped_;
  std::list<SegmentObserver> observers_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_MEMORY_SEGMENT_TABLE_H_
