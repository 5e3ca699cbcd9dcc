#include "absl/strings/str_format.h"
#include "client/worker/registration/registration_impl.h"

namespace gpumemd {

std::shared_ptr<Registry> Registry::Of(Collectives& collectives) {
  return std::static_pointer_cast<Registry>(collectives.Registry([&] {
    auto registry = std::make_shared<Registry>();
    collectives.OnClosing([registry] {
      for (const auto& member : registry->Members()) member->Detach();
    });
    return registry;
  }));
}

void Registry::Add(const std::shared_ptr<Registration::Impl>& registration) {
  const std::lock_guard lock(mutex_);
  std::erase_if(members_, [](const auto& member) { return member.expired(); });
  members_.push_back(registration);
}

uint64_t Registry::NumberRegistration() {
  const std::lock_guard lock(mutex_);
  return ++last_registration_;
}

uint64_t Registry::NumberWindow() {
  const std::lock_guard lock(mutex_);
  return *windows_.insert(++last_window_).first;
}

void Registry::Forget(uint64_t window) {
  const std::lock_guard lock(mutex_);
  windows_.erase(window);
}

std::string Registry::DescribeWindows() {
  const std::lock_guard lock(mutex_);
  // FNV-1a.
  uint32_t checksum = 2166136261;
  for (const uint64_t number : windows_) {
    checksum = (checksum ^ static_cast<uint32_t>(number)) * 16777619;
  }
  return absl::StrFormat("%d earlier ones (checksum %08x)", windows_.size(),
                         checksum);
}

std::vector<std::shared_ptr<Registration::Impl>> Registry::Members() {
  std::vector<std::shared_ptr<Registration::Impl>> alive;
  const std::lock_guard lock(mutex_);
  for (const auto& member : members_) {
    if (auto held = member.lock()) alive.push_back(std::move(held));
  }
  return alive;
}

}  // namespace gpumemd
