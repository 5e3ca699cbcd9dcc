// The snapshot file: safetensors, whose last tensor holds a CRC-32 for each
// block of all that precedes it. docs/snapshots.md describes it.

#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_FORMAT_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_FORMAT_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/tensor.h"

namespace gpumemd::snapshot {

// In the metadata. A job's snapshot has the later format since it stores its
// table; a plain pool's still has the first.
inline constexpr char kFormatKey[] = "gpumemd.format";
inline constexpr char kFirstFormat[] = "1";
inline constexpr char kLatestFormat[] = "2";
inline constexpr uint64_t kBlockBytes = 1 << 20;
// The length that starts the file, and the safetensors library's limit on it.
inline constexpr uint64_t kLengthBytes = 8;
inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// In the metadata: tells one snapshot from another.
inline constexpr char kIdKey[] = "gpumemd.id";

using Metadata = std::map<std::string, std::string>;

// A tensor as the file has it: row-major.
struct Stored {
  DType dtype = DType::kUInt8;
  std::vector<int64_t> shape;
  uint64_t bytes = 0;
  uint64_t position = 0;  // From the start of the file.

  friend bool operator==(const Stored&, const Stored&) = default;
};

// Such as "float32 [2, 3]".
std::string Describe(const Stored& tensor);

using Catalog = std::map<std::string, Stored>;

// The name and form under which the memory of `spec` is stored. A name says so
// where that is not the tensor itself: "w@0,2,3,1" is w.permute(0, 2, 3, 1),
// and "w@bytes" is memory that safetensors cannot describe.
std::pair<std::string, Stored> StoredAs(const TensorSpec& spec);

struct Layout {
  Metadata metadata;
  Catalog tensors;
  uint64_t data_begin = 0;
  uint64_t data_end = 0;  // Where the checksums begin.
  bool has_checksums = true;

  uint64_t blocks() const { return (data_end + kBlockBytes - 1) / kBlockBytes; }
  uint64_t file_bytes() const { return data_end + 4 * blocks(); }
};

// Gives the layout's tensors their positions. Returns the file's first
// data_begin bytes.
absl::StatusOr<std::string> Arrange(Layout& layout);

enum class Accept { kSnapshots, kAnySafetensors };

// `json` follows the length in a file of `file_bytes`. Trusts nothing. The
// shape of a tensor whose values are narrower than a byte counts bytes.
//
//   DATA_LOSS            It is truncated or damaged.
//   FAILED_PRECONDITION  It is not accepted, or of a later format.
absl::StatusOr<Layout> ParseHeader(std::string_view json, uint64_t file_bytes,
                                   Accept accept = Accept::kSnapshots);

// What `bytes` at `position`, within one block, add to its checksum. That is
// the exclusive or of all its pieces' shares, so ranks need no order.
uint32_t ChecksumShare(const Layout& layout, uint64_t position,
                       std::span<const char> bytes);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_FORMAT_H_
