// attach_bench POOL DEVICE: times a new process's first attachment to a pool,
// and prints it as JSON. Standard input lists the float32 tensors to ask for,
// one a line: the name, then the dimensions.

#include <exception>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "gpumemd/client.h"
#include "platform/status_macros.h"

namespace {

std::vector<gpumemd::TensorSpec> ReadSpecs() {
  std::vector<gpumemd::TensorSpec> specs;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    gpumemd::TensorSpec& spec = specs.emplace_back();
    words >> spec.name;
    for (int64_t size = 0; words >> size;) spec.shape.push_back(size);
  }
  return specs;
}

absl::Status Attach(const char* name, const char* device_name) {
  const std::vector<gpumemd::TensorSpec> specs = ReadSpecs();
  absl::Time last = absl::Now();
  const auto lap = [&last] {
    const absl::Time start = std::exchange(last, absl::Now());
    return absl::ToDoubleMilliseconds(last - start);
  };
  ASSIGN_OR_RETURN(const auto device, gpumemd::Device::Parse(device_name));
  if (!device.is_host()) gpumemd::Device::GpuCount();  // Loads the driver.
  const double driver = lap();
  ASSIGN_OR_RETURN(auto client, gpumemd::Client::Connect());
  const double connect = lap();
  ASSIGN_OR_RETURN(auto pool, client.OpenPool(name, device, {.durable = true}));
  ASSIGN_OR_RETURN(const auto tensors, pool.GetOrCreateTensors(specs));
  const double attach = lap();
  uint64_t bytes = 0;
  for (const gpumemd::Tensor& tensor : tensors) bytes += tensor.bytes();
  std::cout << R"({"driver": )" << driver << R"(, "connect": )" << connect
            << R"(, "attach": )" << attach << R"(, "bytes": )" << bytes
            << "}\n";
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) try {
  const absl::Status status =
      argc == 3 ? Attach(argv[1], argv[2])
                : absl::InvalidArgumentError("usage: attach_bench POOL DEVICE");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
