#include <utility>

#include "client/capi/boundary.h"

using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

int gpumemd_communicator_create(const char* device,
                                const gpumemd_communicator_options* options,
                                gpumemd_communicator** communicator) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE(options);
    REQUIRE(communicator);
    gpumemd::CommunicatorOptions converted = {options->rank, options->size};
    if (options->rendezvous_directory != nullptr) {
      converted.rendezvous_directory = options->rendezvous_directory;
    }
    if (options->address != nullptr) converted.address = options->address;
    if (options->timeout_seconds != 0) {
      converted.timeout = absl::Seconds(options->timeout_seconds);
    }
    ASSIGN_OR_RETURN(const auto parsed, gpumemd::Device::Parse(device));
    ASSIGN_OR_RETURN(auto created,
                     gpumemd::Communicator::Create(parsed, converted));
    *communicator = new gpumemd_communicator{std::move(created)};
    return absl::OkStatus();
  });
}

void gpumemd_communicator_release(gpumemd_communicator* communicator) {
  delete communicator;
}

int gpumemd_communicator_register(gpumemd_communicator* communicator,
                                  const gpumemd_tensor* tensor) {
  return Guard([&] {
    REQUIRE(communicator);
    REQUIRE(tensor);
    return communicator->communicator.Register(tensor->tensor);
  });
}

int gpumemd_communicator_all_reduce(gpumemd_communicator* communicator,
                                    void* data, uint64_t count, int32_t dtype,
                                    void* stream) {
  return Guard([&] {
    REQUIRE(communicator);
    return communicator->communicator.AllReduce(
        data, count, static_cast<gpumemd::DType>(dtype), AsStream(stream));
  });
}

int gpumemd_communicator_synchronize(gpumemd_communicator* communicator,
                                     void* stream) {
  return Guard([&] {
    REQUIRE(communicator);
    return communicator->communicator.Synchronize(AsStream(stream));
  });
}
