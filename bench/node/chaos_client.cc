#include "bench/node/chaos_client.h"

#include <random>

#include "absl/strings/str_format.h"
#include "client/memory/local_devices.h"
#include "gpumemd/client.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

constexpr uint64_t kTensorsPerPool = 12;

// The bytes of a pool's tensor `index`.
std::string ContentsOf(const std::string& pool, uint64_t index) {
  std::string bytes(1000 + index * 100'000, static_cast<char>(1 + index));
  return bytes.replace(0, pool.size(), pool);
}

class ChaosClient {
 public:
  ChaosClient(Client client, std::string name, Device device,
              LocalDevice& local, uint64_t seed, Testimony& testimony)
      : client_(std::move(client)),
        name_(std::move(name)),
        device_(device),
        local_(local),
        random_(seed),
        testimony_(testimony) {}

  // Opens the pool, and uses it for a while.
  absl::Status Visit() {
    ASSIGN_OR_RETURN(Pool pool, client_.OpenPool(name_, device_,
                                                 {.durable = true,
                                                  .adopt = random_() % 2 == 0,
                                                  .staged = true}));
    RETURN_IF_ERROR(Audit(pool));
    for (uint64_t left = random_() % 16; left > 0; --left) {
      if (testimony_.least == kTensorsPerPool) {
        testimony_.least = 0;
        RETURN_IF_ERROR(pool.Delete());
        testimony_.most = 0;
        break;
      }
      RETURN_IF_ERROR(Operate(pool));
      ++testimony_.operations;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Operate(Pool& pool) {
    const uint64_t choice = random_() % 16;
    if (choice < 6) return AddTensor(pool);
    if (choice < 10) return pool.Allocate(1 + random_() % (2 << 20)).status();
    if (choice < 12) {
      ASSIGN_OR_RETURN(Pool brief, client_.OpenPool(name_ + "/brief", device_));
      ASSIGN_OR_RETURN(void* block, brief.Allocate(1000));
      RETURN_IF_ERROR(brief.Free(block));
      return brief.Trim();
    }
    if (choice < 15) {
      ASSIGN_OR_RETURN(Pool reader,
                       client_.OpenPool(name_, device_, {.read_only = true}));
      return Audit(reader);
    }
    RETURN_IF_ERROR(pool.Sleep().status());
    RETURN_IF_ERROR(pool.Wake().status());
    return Audit(pool);
  }

  absl::Status AddTensor(Pool& pool) {
    const uint64_t index = testimony_.least;
    const std::string bytes = ContentsOf(name_, index);
    ASSIGN_OR_RETURN(
        const Tensor tensor,
        pool.GetOrCreateTensor(
            {std::to_string(index), DType::kUInt8, {std::ssize(bytes)}}));
    RETURN_IF_ERROR(Expect(tensor, std::string(bytes.size(), '\0')));
    RETURN_IF_ERROR(local_.Copy(tensor.data(), bytes.data(), bytes.size()));
    ++testimony_.most;
    RETURN_IF_ERROR(pool.Publish());
    ++testimony_.least;
    return absl::OkStatus();
  }

  absl::Status Audit(Pool& pool) {
    ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool.ListTensors());
    if (tensors.size() < testimony_.least || tensors.size() > testimony_.most) {
      return absl::DataLossError(absl::StrFormat(
          "%s has %d tensors, not %d to %d", name_, tensors.size(),
          testimony_.least.load(), testimony_.most.load()));
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      RETURN_IF_ERROR(Expect(tensors[i], ContentsOf(name_, i)));
    }
    testimony_.least = testimony_.most = tensors.size();
    ++testimony_.audits;
    return absl::OkStatus();
  }

  absl::Status Expect(const Tensor& tensor, const std::string& wanted) {
    std::string found(tensor.bytes(), '?');
    RETURN_IF_ERROR(local_.Copy(found.data(), tensor.data(), found.size()));
    if (found == wanted) return absl::OkStatus();
    return absl::DataLossError(absl::StrFormat(
        "tensor %s of %s has the wrong bytes", tensor.spec().name, name_));
  }

  Client client_;
  const std::string name_;
  const Device device_;
  LocalDevice& local_;
  std::mt19937_64 random_;
  Testimony& testimony_;
};

}  // namespace

absl::Status RunChaosClient(const std::string& directory,
                            const std::string& name, Device device,
                            uint64_t seed, Testimony& testimony) {
  ASSIGN_OR_RETURN(LocalDevice* const local, LocalDeviceOf(device));
  absl::StatusOr<Client> client;
  // A first connection gives a daemon that is down only two seconds.
  do {
    client = Client::Connect({directory, absl::Minutes(2)});
  } while (absl::IsUnavailable(client.status()) &&
           access(directory.c_str(), F_OK) == 0);
  RETURN_IF_ERROR(client.status());
  ChaosClient actor(*client, name, device, *local, seed, testimony);
  while (true) RETURN_IF_ERROR(actor.Visit());
}

}  // namespace gpumemd
