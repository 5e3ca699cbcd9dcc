#include "client/worker/collectives/background_call.h"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace gpumemd {
namespace {

constexpr auto kAtExit = std::chrono::seconds(5);

struct Calls {
  const pid_t owner = getpid();
  std::mutex mutex;
  std::vector<std::shared_future<void>> running;
};

Calls& AllCalls() {
  static auto* const calls = new Calls;
  return *calls;
}

void AwaitCalls() {
  Calls& calls = AllCalls();
  if (getpid() != calls.owner) return;  // A forked child has no such thread.
  const auto deadline = std::chrono::steady_clock::now() + kAtExit;
  const std::lock_guard lock(calls.mutex);
  for (const auto& call : calls.running) call.wait_until(deadline);
}

}  // namespace

std::shared_future<void> CallInBackground(std::function<void()> call) {
  // Handlers run in reverse order, so this one precedes CUDA's and NCCL's.
  [[maybe_unused]] static const int registered = std::atexit(AwaitCalls);
  std::packaged_task<void()> task(std::move(call));
  std::shared_future<void> done = task.get_future();
  Calls& calls = AllCalls();
  const std::lock_guard lock(calls.mutex);
  std::erase_if(calls.running, [](const auto& earlier) {
    return earlier.wait_for(std::chrono::seconds(0)) ==
           std::future_status::ready;
  });
  calls.running.push_back(done);
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace gpumemd
