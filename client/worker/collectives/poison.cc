#include "client/worker/collectives/poison.h"

#include <atomic>
#include <map>
#include <mutex>

namespace gpumemd {
namespace {

struct Targets {
  std::mutex mutex;
  std::map<uint32_t*, Device> words;
};

Targets& AllTargets() {
  static Targets* const targets = new Targets;  // Watchdogs outlast main.
  return *targets;
}

}  // namespace

PoisonTarget ExposeToPoison(Device device, uint32_t* word) {
  Targets& targets = AllTargets();
  {
    const std::lock_guard lock(targets.mutex);
    targets.words.emplace(word, device);
  }
  return PoisonTarget(word, [&targets](uint32_t* exposed) {
    const std::lock_guard lock(targets.mutex);
    targets.words.erase(exposed);
  });
}

void Poison(Device device) {
  Targets& targets = AllTargets();
  const std::lock_guard lock(targets.mutex);
  for (const auto& [word, its_device] : targets.words) {
    if (its_device == device) std::atomic_ref(*word).store(1);
  }
}

}  // namespace gpumemd
