// Labels that mean something to the daemon or the library, besides a job's.

#ifndef GPUMEMD_PROTO_POOL_LABELS_H_
#define GPUMEMD_PROTO_POOL_LABELS_H_

namespace gpumemd {

// The pool can be made again, so the daemon may delete it while it has no
// lease. The value means nothing.
inline constexpr char kCacheLabel[] = "gpumemd/cache";
// The pool holds a model's files, and is never written again. The value
// identifies those files.
inline constexpr char kSourceLabel[] = "gpumemd/source";

}  // namespace gpumemd

#endif  // GPUMEMD_PROTO_POOL_LABELS_H_
