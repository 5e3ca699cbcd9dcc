#ifndef GPUMEMD_CLIENT_WORKER_COLLECTIVES_BACKGROUND_CALL_H_
#define GPUMEMD_CLIENT_WORKER_COLLECTIVES_BACKGROUND_CALL_H_

#include <functional>
#include <future>

namespace gpumemd {

// Makes a call that may never return, on a thread that nobody has to join.
// The process's exit gives such calls a few seconds, before it tears down the
// libraries that were loaded at the first of them.
std::shared_future<void> CallInBackground(std::function<void()> call);

}  // namespace gpumemd

#endif  // GPUMEMD_CLIENT_WORKER_COLLECTIVES_BACKGROUND_CALL_H_
