#ifndef GPUMEMD_CLIENT_WORKER_STATE_TABLE_H_
#define GPUMEMD_CLIENT_WORKER_STATE_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/state_table.h"

namespace gpumemd::state {

// One storage of a table: the unit that is allocated, digested and copied.
struct Block {
  std::string name;
  uint64_t bytes = 0;
  size_t first_tensor = 0;
  // That of its tensors; uint8 if they differ in it.
  DType dtype = DType::kUInt8;
  bool on_host = false;
  // These hold if they do for all of its tensors.
  bool frozen = true;
  bool buffer = true;
  // Whether it is one tensor, and nothing else.
  bool plain = false;
  std::vector<size_t> tensors;
  // It is a tensor of another pool, and no copy of the job has its bytes.
  bool shared = false;
};

// A StateTable that has been checked, with its tensors grouped into blocks.
// Strides are filled in, and no StateTensor::data is kept.
class Table {
 public:
  static absl::StatusOr<std::shared_ptr<const Table>> Create(StateTable table);
  // DATA_LOSS unless `bytes` came from Encode.
  static absl::StatusOr<std::shared_ptr<const Table>> Decode(
      std::string_view bytes);

  std::string Encode() const;

  const StateTable& given() const { return given_; }
  std::span<const StateTensor> tensors() const { return given_.tensors; }
  // Those that are on_host come last.
  std::span<const Block> blocks() const { return blocks_; }
  size_t block_of(size_t tensor) const { return block_of_[tensor]; }
  // From the tensor's first element to the end of its last.
  uint64_t bytes_of(size_t tensor) const { return bytes_of_[tensor]; }

 private:
  explicit Table(StateTable table) : given_(std::move(table)) {}

  absl::Status CheckTensors();
  absl::Status GroupIntoBlocks();

  StateTable given_;
  std::vector<Block> blocks_;
  std::vector<size_t> block_of_;
  std::vector<uint64_t> bytes_of_;
};

// FAILED_PRECONDITION, naming the first difference, unless `stored` has every
// tensor of `given` in the same form, and the same settings. With
// `fewer_settings`, it may lack some of those.
absl::Status CompareTables(const Table& stored, const Table& given,
                           bool fewer_settings);

}  // namespace gpumemd::state

#endif  // GPUMEMD_CLIENT_WORKER_STATE_TABLE_H_
