#ifndef GPUMEMD_CLIENT_WORKER_CHECKPOINT_PIECE_H_
#define GPUMEMD_CLIENT_WORKER_CHECKPOINT_PIECE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/worker/checkpoint/copier.h"
#include "client/worker/checkpoint/format.h"

namespace gpumemd::snapshot {

// Memory that holds a range of one of the file's tensors.
struct Piece {
  // The packed forms depend on where a rank's range starts, so the file has
  // them unpacked.
  enum class Form {
    kPlain,
    kBits,    // For the file's bools.
    kScaled,  // For its float32s, as StateArray::scales describes.
  };

  // All of a tensor.
  static Piece Of(const TensorSpec& spec, void* data);

  std::string name;
  Stored whole;
  // These three count bytes of the file's tensor.
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t skipped = 0;  // What `data` holds before `offset`.
  char* data = nullptr;
  char* scales = nullptr;
  Form form = Form::kPlain;
  DType scaled_dtype = DType::kFloat16;  // Of `data`, for kScaled.
  uint64_t digest = 0;  // Tells whether two ranks have the same bytes.
};

// Both wait for `copier`. The first fetches the file's bytes from `at` in the
// piece; the second stores all of them, in a piece that is packed.
absl::Status Unpack(const Piece& piece, uint64_t at, std::span<char> into,
                    Copier& copier);
absl::Status Pack(std::string_view bytes, const Piece& piece, Copier& copier);

}  // namespace gpumemd::snapshot

#endif  // GPUMEMD_CLIENT_WORKER_CHECKPOINT_PIECE_H_
