// The table of a job's tensors: all that a Run knows of a model or optimizer.

#ifndef GPUMEMD_STATE_TABLE_H_
#define GPUMEMD_STATE_TABLE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gpumemd/tensor.h"

namespace gpumemd {

// The values are those of the C ABI.
enum class StateRole : int32_t {
  kWeight = 0,
  kOptimizerState = 1,
  // Each rank has its own, and it may gain infinities, though no NaNs.
  kBuffer = 2,
};

// Where a rank's tensor lies in a larger one that the ranks share out.
struct StateSlice {
  std::vector<int64_t> whole_shape;
  std::vector<int64_t> whole_strides;  // Empty means row-major.
  // In elements, in the whole's memory order. The ranks' ranges must cover the
  // whole, and may repeat.
  uint64_t start = 0;
  uint64_t count = 0;

  friend bool operator==(const StateSlice&, const StateSlice&) = default;
};

struct StateTensor {
  // As this rank has it. The name is unique in the table. By convention it is
  // "weights/NAME", "buffers/NAME", or for an optimizer "KEY/NAME", such as
  // "exp_avg/NAME".
  TensorSpec spec;
  StateRole role = StateRole::kWeight;

  // Null for a tensor that the program uses in the pool: see Run::tensor.
  // Otherwise the program's own memory, which each commit copies into the pool.
  // That suits small tensors that change before the next update, such as
  // batch-norm statistics. It must not be the pool's memory of another tensor.
  void* data = nullptr;
  // It lies in host memory, although the job is on a GPU.
  bool on_host = false;
  // It is not expected to change, so room for a second host copy is found only
  // if it does.
  bool frozen = false;
  // A commit is usable however many NaNs and infinities this holds.
  bool allow_non_finite = false;

  // The name of its memory; by default its own name. Tensors that give the same
  // are views of one block, which is as long as the longest of them asks.
  std::string storage;
  uint64_t storage_offset = 0;  // In bytes.
  uint64_t storage_bytes = 0;   // 0 for up to this tensor's end.

  // The rest says how a snapshot stores it.
  // The name of the whole, for several slices of one on a rank. By default it
  // is the tensor's name.
  std::string whole;
  std::optional<StateSlice> slice;
  // A shard that is no range of the whole. Its snapshots fit only the same
  // number of ranks.
  bool per_rank = false;
  // Its uint8s hold one bit for each element of `slice`, lowest first. A
  // snapshot has them as bools.
  bool bits = false;
  // The name of the table's float32 tensor with its StateArray::scales. A
  // snapshot has the values that both stand for, as float32.
  std::string scales;

  // For a weight that several jobs share: the pool of this tenant that holds
  // it, as LoadPool makes one, and its name there. The job maps it read-only
  // and keeps only its digest, though a snapshot holds it whole. A successor
  // must give the same values, from any pool. It must be alone in its storage,
  // and `data` must be null or its address in that pool.
  std::string shared_pool;
  std::string shared_name;

  friend bool operator==(const StateTensor&, const StateTensor&) = default;
};

struct StateTable {
  std::vector<StateTensor> tensors;
  // What a successor must match, as names and values: hyperparameters, say.
  std::vector<std::pair<std::string, std::string>> settings;
  // The program's own notes on these tensors, stored with them.
  std::string description;

  friend bool operator==(const StateTable&, const StateTable&) = default;
};

}  // namespace gpumemd

#endif  // GPUMEMD_STATE_TABLE_H_
