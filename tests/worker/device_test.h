// A fixture for tests that run on the host and on a GPU, with a real daemon.

#ifndef GPUMEMD_TESTS_WORKER_DEVICE_TEST_H_
#define GPUMEMD_TESTS_WORKER_DEVICE_TEST_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "client/worker/backend/backend.h"
#include "gpumemd/client.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace gpumemd {

// These throw, which fails the test, so that they can stand in expressions.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

class DeviceTest : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      SKIP_WITHOUT_GPU();
    }
    backend_ = Must(Backend::Create(device()));
  }

  static Device device() {
    return GetParam() ? Device::Gpu(0) : Device::Host();
  }
  // Starts the daemon at first use, so that other tests can run under a tool
  // that would follow it, such as compute-sanitizer.
  Client& client() {
    std::call_once(connected_, [this] {
      daemon_.emplace();
      client_.emplace(Must(Client::Connect({daemon_->directory()})));
    });
    return *client_;
  }

  template <typename T>
  void Write(void* destination, const std::vector<T>& values) {
    Must(backend_->Write(destination, AsBytes<T>(values), nullptr));
  }
  template <typename T>
  std::vector<T> Read(const void* source, size_t count) {
    std::vector<T> values(count);
    Must(backend_->Read(values.data(), source, count * sizeof(T), nullptr));
    return values;
  }
  // A copy of `values` on the device, which lasts as long as the test.
  template <typename T>
  T* Place(const std::vector<T>& values) {
    placed_.push_back(Must(backend_->Allocate(values.size() * sizeof(T))));
    Write(placed_.back().get(), values);
    return reinterpret_cast<T*>(placed_.back().get());
  }

 private:
  std::once_flag connected_;
  std::optional<TestDaemon> daemon_;
  std::optional<Client> client_;
  std::unique_ptr<Backend> backend_;
  std::vector<Scratch> placed_;
};

#define ON_HOST_AND_GPU(fixture)      \
  INSTANTIATE_TEST_SUITE_P(           \
      On, fixture, ::testing::Bool(), \
      [](const auto& on) { return on.param ? "Gpu" : "Host"; })

}  // namespace gpumemd

#endif  // GPUMEMD_TESTS_WORKER_DEVICE_TEST_H_
