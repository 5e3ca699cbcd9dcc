#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_READER_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_READER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/worker/checkpoint/format.h"
#include "client/worker/checkpoint/parallel.h"
#include "client/worker/checkpoint/piece.h"
#include "gpumemd/snapshot_info.h"
#include "platform/unique_fd.h"

namespace gpumemd::snapshot {

// A safetensors file. No byte of a snapshot is handed out before its checksum
// is checked. A damaged file is DATA_LOSS.
class Reader {
 public:
  static absl::StatusOr<Reader> Open(const std::string& path,
                                     Accept accept = Accept::kSnapshots);
  // A file's bytes, in a host tensor.
  static absl::StatusOr<Reader> Open(Tensor image);

  // With no `data`, it is only checked.
  struct Range {
    uint64_t position;
    uint64_t bytes;
    char* data;
  };
  struct Order {
    const Reader* reader;
    std::span<const Range> ranges;
    std::string context;  // For an error, unless it is empty.
  };

  static Lanes LanesFor(Device device, uint64_t bytes);
  // Reads from several files in one pass, to the device of `lanes`, which come
  // from LanesFor.
  static absl::Status Fetch(std::span<const Order> orders, Lanes& lanes,
                            const Progress& progress);

  const Layout& layout() const { return layout_; }
  // A text that differs once the file has been written to, or is another.
  absl::StatusOr<std::string> Identity() const;
  // Empty if the metadata has no such key.
  std::string Find(const std::string& key) const;

  // FAILED_PRECONDITION unless the file has each piece's tensor, in its form.
  absl::Status Check(std::span<const Piece> pieces) const;
  // Fills the pieces, which lie on `device`, reading only the blocks needed.
  absl::Status Load(std::span<const Piece> pieces, Device device,
                    const Progress& progress) const;
  absl::StatusOr<std::string> ReadTensor(const std::string& name) const;
  // Checks every `parts`-th block, from block `part`.
  absl::Status Verify(int part, int parts, const Progress& progress) const;
  // The whole file, into layout().file_bytes() of host memory.
  absl::Status CopyTo(char* image, const Progress& progress) const;

 private:
  Reader() = default;

  absl::Status Start(uint64_t file_bytes, Accept accept);
  absl::Status ReadAt(uint64_t position, std::span<char> into) const;
  absl::Status Fetch(std::span<const Range> ranges, Device device,
                     const Progress& progress) const;

  // The `ranges` all lie in the block at `begin`.
  absl::Status FetchBlock(uint64_t begin, std::span<const Range> ranges,
                          Device device, Lane& lane) const;
  uint64_t BlockBytes() const;

  UniqueFd file_;
  std::optional<Tensor> image_;
  Layout layout_;
  std::vector<uint32_t> checksums_;
};

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_READER_H_
