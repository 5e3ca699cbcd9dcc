// 2:4 sparsity: masks, the search for a channel order, the compressed form and
// a sparse Linear. The host and every GPU give the same bits.
//
// Weights are fp32, fp16 or bf16. Pointers are to memory on `device` unless
// said otherwise, and work on a GPU is queued on `stream`. In a packed mask,
// bit i % 8 of byte i / 8 is set if element i, in memory order, is kept.
//
// Bad data is found on the device, so a function that reads values takes a
// `fault`: null, or a word that it sets to 1 then and otherwise leaves alone.

#ifndef GPUMEMD_SPARSITY_H_
#define GPUMEMD_SPARSITY_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gpumemd/device.h"
#include "gpumemd/tensor.h"

namespace gpumemd::sparsity {

// Ties go to the lower index. The values are those of the C ABI.
enum class Pattern : int32_t {
  // The two largest of every four input channels.
  k1d = 0,
  // Two in each row and column of every 4x4 block, with the largest sum. The
  // transpose is then 2:4 as well.
  k2dBest = 1,
  // The largest first, while its row and column in the block have room.
  k2dGreedy = 2,
};

// A tensor that fills a block of memory, in any order of dimensions. Strides
// are in elements: a Linear's weight has 1 and its number of inputs.
struct Weight {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  uint64_t size = 0;
  // Between input channels, whose number is a multiple of 4.
  uint64_t channel_stride = 1;
  // Between output channels, likewise. Only the 2-D patterns need it.
  uint64_t row_stride = 0;
};

constexpr uint64_t MaskBytes(uint64_t size) { return (size + 31) / 32 * 4; }

// Writes MaskBytes(weight.size) bytes to `mask`, which is aligned to 4. An
// infinity or a NaN is a fault.
absl::Status ComputeMask(Device device, const Weight& weight, Pattern pattern,
                         uint8_t* mask, uint32_t* fault, Stream stream);

// Between a packed mask and one byte for each element.
absl::Status PackMask(Device device, const bool* kept, uint64_t size,
                      uint8_t* mask, Stream stream);
absl::Status UnpackMask(Device device, const uint8_t* mask, uint64_t size,
                        bool* kept, Stream stream);

struct MaskedTensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;  // Any of 2, 4 or 8 bytes.
  uint64_t size = 0;
  const uint8_t* mask = nullptr;
};

// Sets every pruned element to +0, whatever it held. One launch covers 896
// tensors.
absl::Status ApplyMasks(Device device, std::span<const MaskedTensor> tensors,
                        Stream stream);

struct SearchOptions {
  // Where to search. Small matrices are searched on the host, which is faster.
  Device device = Device::Host();
  Stream stream = nullptr;
  uint64_t seed = 0;
  // Scales the work, which depends only on the matrix. So the order depends on
  // the matrix, the seed and this, and not on the device or its threads.
  double effort = 1;
  // Spends this long instead. The order then depends on the machine's speed.
  std::optional<absl::Duration> budget;
  // Called now and then with the share done. False cancels the search.
  std::function<bool(double)> progress;
};

struct ChannelOrder {
  // Column i of the permuted matrix is column order[i] of the original.
  std::vector<int64_t> order;
  // The magnitude that the 1-D pattern keeps. It never falls.
  double kept_before = 0;
  double kept_after = 0;
  // What keeping each row's larger half would: no order does better.
  double bound = 0;
};

// Searches for the order of columns in which 2:4 keeps the most magnitude.
// `matrix` is row-major, in host memory; stack the rows of all the weights that
// must share the order. Blocks until done.
//
//   INVALID_ARGUMENT  `columns` is no multiple of 4, or a value is not finite.
//   CANCELLED         `progress` returned false.
absl::StatusOr<ChannelOrder> SearchChannelOrder(std::span<const float> matrix,
                                                uint64_t columns,
                                                const SearchOptions& options);

// The compressed form of `size` elements, a multiple of 8, whose groups are
// adjacent. A group has two values and four bits: the place of the first value
// in the low two, and of the second, which is later, in the high two. Even
// groups take the low half of a byte.
struct Compressed {
  void* values = nullptr;       // size / 2 elements.
  uint8_t* metadata = nullptr;  // size / 8 bytes.
  DType dtype = DType::kFloat32;
  uint64_t size = 0;
};

// A group with three or four nonzeros is a fault.
absl::Status Compress(Device device, const void* dense,
                      const Compressed& compressed, uint32_t* fault,
                      Stream stream);
// Places out of order are a fault.
absl::Status Decompress(Device device, const Compressed& compressed,
                        void* dense, uint32_t* fault, Stream stream);

// A row-major int8 matrix with a scale for each row. There is no zero point,
// so zeros stay zeros.
struct Quantized {
  int8_t* values = nullptr;
  float* scales = nullptr;
  uint64_t rows = 0;
  uint64_t columns = 0;
};

// Maps each row's largest magnitude to 127. An infinity or a NaN is a fault.
absl::Status Quantize(Device device, const void* values, DType dtype,
                      const Quantized& quantized, uint32_t* fault,
                      Stream stream);
absl::Status Dequantize(Device device, const Quantized& quantized, void* values,
                        DType dtype, Stream stream);

// output = input * weight^T + bias, on sparse tensor cores through cuSPARSELt.
// Matrices are row-major and aligned to 16 bytes. Not thread-safe, and its
// calls must not overlap on the GPU.
class Linear {
 public:
  struct Options {
    // [outputs][inputs], 2:4 along the inputs. Create keeps a compressed copy.
    const void* weight = nullptr;
    // Null, or [outputs]. It is read at each call.
    const void* bias = nullptr;
    DType dtype = DType::kBFloat16;  // Or kFloat16.
    uint64_t outputs = 0;            // Both are multiples of 16.
    uint64_t inputs = 0;
  };
  struct Batch {
    const void* input = nullptr;  // [rows][inputs]
    void* output = nullptr;       // [rows][outputs]
    uint64_t rows = 0;            // A multiple of kRowMultiple.
  };
  struct Choice {
    int32_t algorithm = 0;
    absl::Duration time;  // Of one product, to compare with a dense one.
  };
  static constexpr uint64_t kRowMultiple = 8;

  // Waits for the stream.
  //
  //   FAILED_PRECONDITION  No cuSPARSELt, or `device` has no sparse cores.
  //   INVALID_ARGUMENT     A bad shape or dtype, or the weight is not 2:4.
  static absl::StatusOr<std::unique_ptr<Linear>> Create(Device device,
                                                        const Options& options,
                                                        Stream stream);
  virtual ~Linear() = default;

  // Times every algorithm on this batch, and waits for the stream.
  virtual absl::StatusOr<Choice> Tune(const Batch& batch, Stream stream) = 0;
  // The first call with a number of rows makes a plan; later ones only launch.
  // The last 128 plans are kept, and all that a CUDA graph has captured. An
  // algorithm may refuse other rows than it was tuned for: then Tune again.
  //
  //   FAILED_PRECONDITION  `stream` is capturing, and there is no plan yet.
  virtual absl::Status Forward(const Batch& batch, int32_t algorithm,
                               Stream stream) = 0;
};

}  // namespace gpumemd::sparsity

#endif  // GPUMEMD_SPARSITY_H_
