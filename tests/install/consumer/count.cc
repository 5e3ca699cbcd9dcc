// Counts its runs in a durable pool.

#include <cstdint>
#include <iostream>

#include "gpumemd/client.h"

int main() {
  auto client = gpumemd::Client::Connect();
  if (!client.ok()) {
    std::cerr << client.status() << "\n";
    return 1;
  }
  auto pool =
      client->OpenPool("runs", gpumemd::Device::Host(), {.durable = true});
  if (!pool.ok()) {
    std::cerr << pool.status() << "\n";
    return 1;
  }
  auto count = pool->GetOrCreateTensor(
      {.name = "count", .dtype = gpumemd::DType::kInt64, .shape = {1}});
  if (!count.ok()) {
    std::cerr << count.status() << "\n";
    return 1;
  }
  std::cout << ++*static_cast<int64_t*>(count->data()) << "\n";
}
