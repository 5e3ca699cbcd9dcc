#ifndef GPUMEMD_TENSOR_H_
#define GPUMEMD_TENSOR_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/device.h"

namespace gpumemd {

// The values are those of the wire and of the C ABI.
enum class DType : int32_t {
  kFloat32 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kFloat64 = 4,
  kInt8 = 5,
  kInt16 = 6,
  kInt32 = 7,
  kInt64 = 8,
  kUInt8 = 9,
  kBool = 10,
  kComplex64 = 11,
  kComplex128 = 12,
  kFloat8E4M3FN = 13,
  kFloat8E5M2 = 14,
  kUInt16 = 15,
  kUInt32 = 16,
  kUInt64 = 17,
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2FNUZ = 19,
  kFloat8E8M0FNU = 20,
  kFloat4E2M1FNX2 = 21,  // An element is one byte, which holds two values.
};

// Bytes per element; 0 for a value that is no DType.
uint64_t DTypeSize(DType dtype);
// PyTorch's name for it, such as "bfloat16".
std::string_view DTypeName(DType dtype);
absl::StatusOr<DType> ParseDType(std::string_view name);

struct TensorSpec {
  std::string name;
  DType dtype = DType::kFloat32;
  // Empty for a scalar. A dimension may be 0.
  std::vector<int64_t> shape;
  // In elements, none negative. Empty means row-major.
  std::vector<int64_t> strides;

  friend bool operator==(const TensorSpec&, const TensorSpec&) = default;
};

// A named tensor of a pool, mapped into this process. Copies are cheap, and
// each keeps the mapping and the pool's lease alive. Finish all GPU work on it
// before dropping the last one.
class Tensor {
 public:
  // What all copies share.
  struct Mapped {
    TensorSpec spec;  // With its strides filled in.
    Device device = Device::Host();
    void* data = nullptr;
    uint64_t bytes = 0;
    bool read_only = false;
    bool imported = false;
    void* pool = nullptr;  // For Pool::Of.
  };

  explicit Tensor(std::shared_ptr<const Mapped> mapped)
      : mapped_(std::move(mapped)) {}

  const TensorSpec& spec() const { return mapped_->spec; }
  Device device() const { return mapped_->device; }
  // Aligned to 256 bytes. May be null if bytes() is 0.
  void* data() const { return mapped_->data; }
  uint64_t bytes() const { return mapped_->bytes; }
  bool read_only() const { return mapped_->read_only; }
  // Whether another process allocated the memory. NCCL cannot share imported
  // GPU memory with peers.
  bool imported() const { return mapped_->imported; }

 private:
  friend class Pool;

  std::shared_ptr<const Mapped> mapped_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_TENSOR_H_
