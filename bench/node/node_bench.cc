// The node service's speed, each figure beside a peer from the same run.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/node/report.h"
#include "client/memory/local_devices.h"
#include "gpumemd/client.h"
#include "platform/files.h"
#include "platform/nccl_library.h"
#include "platform/socket.h"
#include "platform/status_macros.h"
#include "tests/support/test_daemon.h"

namespace gpumemd {
namespace {

using Rows = std::vector<Row>;
using Step = absl::FunctionRef<absl::Status()>;

constexpr uint64_t kMiB = uint64_t{1} << 20;
// No page of these pools is touched, so the budget may exceed the machine.
constexpr char kRoomyConfig[] = "host_budget = \"64GiB\"\n";

absl::Status Nothing() { return absl::OkStatus(); }

// The median seconds that `timed` takes. `undo` runs after each.
absl::StatusOr<double> Median(int runs, Step timed, Step undo = Nothing) {
  std::vector<double> seconds;
  for (int run = 0; run < runs; ++run) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(timed());
    seconds.push_back(absl::ToDoubleSeconds(absl::Now() - start));
    RETURN_IF_ERROR(undo());
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

absl::StatusOr<Pool> OpenIn(const std::string& directory,
                            const std::string& name, Device device,
                            const PoolOptions& options = {}) {
  ASSIGN_OR_RETURN(Client client, Client::Connect({directory}));
  return client.OpenPool(name, device, options);
}

// From the call until the memory can be used.
absl::StatusOr<double> TimeNewSegment(Pool& pool, uint64_t bytes, int runs,
                                      absl::Duration pause) {
  void* block = nullptr;
  return Median(
      runs,
      [&] {
        ASSIGN_OR_RETURN(block, pool.Allocate(bytes));
        return absl::OkStatus();
      },
      [&] {
        RETURN_IF_ERROR(pool.Free(block));
        RETURN_IF_ERROR(pool.Trim());
        absl::SleepFor(pause);
        return absl::OkStatus();
      });
}

absl::Status MeasureCachedBlocks(Device device, Rows& rows) {
  constexpr int kRounds = 10'000;
  constexpr int kLive = 64;
  const TestDaemon daemon;
  ASSIGN_OR_RETURN(Pool pool, OpenIn(daemon.directory(), "blocks", device));
  std::vector<void*> blocks(kLive);
  const auto size = [](int i) { return uint64_t{512} << (i % 16); };
  ASSIGN_OR_RETURN(const double ours, Median(9, [&] {
                     for (int round = 0; round < kRounds; ++round) {
                       for (int i = 0; i < kLive; ++i) {
                         ASSIGN_OR_RETURN(blocks[i], pool.Allocate(size(i)));
                       }
                       for (void* block : blocks)
                         RETURN_IF_ERROR(pool.Free(block));
                     }
                     return absl::OkStatus();
                   }));
  ASSIGN_OR_RETURN(const double theirs, Median(9, [&] {
                     for (int round = 0; round < kRounds; ++round) {
                       for (void*& block : blocks) block = std::malloc(512);
                       for (void* block : blocks) std::free(block);
                     }
                     return absl::OkStatus();
                   }));
  constexpr double kToNanoseconds = 1e9 / kRounds / kLive;
  rows.push_back({"cached allocate and free", ours * kToNanoseconds, "ns",
                  "malloc and free of 512 B", theirs * kToNanoseconds});
  return absl::OkStatus();
}

absl::Status MeasureNewSegments(Device device, Rows& rows) {
  constexpr uint64_t kBytes = 400 * kMiB;
  constexpr int kRuns = 41;
  // Time for a spare to be replaced, and the same for all.
  constexpr absl::Duration kPause = absl::Milliseconds(30);
  ASSIGN_OR_RETURN(LocalDevice* const local, LocalDeviceOf(device));
  // The least that any daemon would have to do.
  absl::StatusOr<LocalDevice::Allocation> memory;
  ASSIGN_OR_RETURN(
      const double exported,
      Median(
          kRuns, [&] { return (memory = local->Allocate(kBytes)).status(); },
          [&] {
            *memory = {};
            absl::SleepFor(kPause);
            return absl::OkStatus();
          }));
  absl::StatusOr<double> peer = exported;
  if (!device.is_host()) {
    ASSIGN_OR_RETURN(void* nccl, NcclLibrary());
    const auto allocate =
        reinterpret_cast<int (*)(void**, size_t)>(dlsym(nccl, "ncclMemAlloc"));
    const auto free =
        reinterpret_cast<int (*)(void*)>(dlsym(nccl, "ncclMemFree"));
    void* data = nullptr;
    peer = Median(
        kRuns,
        [&] {
          return allocate(&data, kBytes) == 0
                     ? absl::OkStatus()
                     : absl::InternalError("ncclMemAlloc failed");
        },
        [&] {
          free(data);
          absl::SleepFor(kPause);
          return absl::OkStatus();
        });
  }
  RETURN_IF_ERROR(peer.status());
  if (!device.is_host()) {
    rows.push_back(
        {"ncclMemAlloc and export in process", exported * 1e6, "us"});
  }
  for (const bool spare : {false, true}) {
    if (spare && device.is_host()) break;
    const TestDaemon daemon({.config = spare ? "spares = [\"400MiB\"]" : ""});
    ASSIGN_OR_RETURN(Pool pool, OpenIn(daemon.directory(), "segments", device));
    ASSIGN_OR_RETURN(const double ours,
                     TimeNewSegment(pool, kBytes, kRuns, kPause));
    rows.push_back(
        {spare ? "new 400 MiB segment, from a spare" : "new 400 MiB segment",
         ours * 1e6, "us",
         device.is_host() ? "memfd and mmap" : "ncclMemAlloc in process",
         *peer * 1e6});
  }
  return absl::OkStatus();
}

absl::Status MeasureAttach(Device device, Rows& rows) {
  const TestDaemon daemon({.config = kRoomyConfig});
  std::vector<TensorSpec> specs;
  specs.reserve(1300);
  for (int i = 0; i < 1300; ++i) {
    specs.push_back(
        {absl::StrFormat("state/transformer.h.%d.mlp.c_fc.weight", i),
         DType::kFloat32,
         {1280, 1398}});
  }
  ASSIGN_OR_RETURN(Client client, Client::Connect({daemon.directory()}));
  absl::StatusOr<std::vector<Tensor>> tensors;
  ASSIGN_OR_RETURN(
      const double seconds,
      Median(
          21,
          [&] {
            ASSIGN_OR_RETURN(
                Pool pool, client.OpenPool("state", device, {.durable = true}));
            return (tensors = pool.GetOrCreateTensors(specs)).status();
          },
          [&] {
            tensors->clear();
            return absl::OkStatus();
          }));
  rows.push_back({"attach 1,300 tensors, 9.3 GB", seconds * 1e3, "ms"});
  return absl::OkStatus();
}

double ResidentMiB(pid_t pid) {
  const std::string status =
      ReadFile(absl::StrFormat("/proc/%d/status", pid)).value_or("");
  return std::atof(status.c_str() + status.find("VmRSS:") + 6) / 1024;
}

absl::Status MeasureManySegments(Rows& rows) {
  TestDaemon daemon({.config = kRoomyConfig});
  ASSIGN_OR_RETURN(const double empty_restart,
                   Median(5, [&] { return daemon.Kill(), daemon.Start(); }));
  ASSIGN_OR_RETURN(Pool pool,
                   OpenIn(daemon.directory(), "many", Device::Host()));
  ASSIGN_OR_RETURN(Pool probe,
                   OpenIn(daemon.directory(), "probe", Device::Host()));
  const auto latency_at = [&](uint64_t segments) -> absl::StatusOr<double> {
    while (pool.Stats().segments < segments) {
      RETURN_IF_ERROR(pool.Allocate(kMiB).status());
    }
    return TimeNewSegment(probe, kMiB, 1001, absl::ZeroDuration());
  };
  ASSIGN_OR_RETURN(const double few, latency_at(1000));
  ASSIGN_OR_RETURN(const double many, latency_at(10'000));
  rows.push_back({"new host segment beside 10,000", many * 1e6, "us",
                  "beside 1,000", few * 1e6});
  rows.push_back({"daemon resident with 10,000 host segments",
                  ResidentMiB(daemon.pid()), "MiB"});
  ASSIGN_OR_RETURN(const double restart, Median(5, [&] {
                     daemon.Kill();
                     RETURN_IF_ERROR(daemon.Start());
                     return probe.Publish();
                   }));
  rows.push_back({"SIGKILL to serving again, 10,000 host segments",
                  restart * 1e3, "ms", "with none", empty_restart * 1e3});
  return absl::OkStatus();
}

// One of many: it holds a pool, waits until all do, and then calls at once.
absl::Status RunCrowdMember(const std::string& directory) {
  constexpr int kParent = 3;
  ASSIGN_OR_RETURN(Pool pool,
                   OpenIn(directory, std::to_string(getpid()), Device::Host()));
  RETURN_IF_ERROR(SendPacket(kParent, "ready"));
  AwaitReadable(kParent, absl::InfiniteDuration());
  return TimeNewSegment(pool, kMiB, 20, absl::ZeroDuration()).status();
}

absl::Status MeasureCrowd(Rows& rows) {
  constexpr int kClients = 256;
  const TestDaemon daemon;
  std::vector<Child> children;
  std::vector<UniqueFd> lines;
  for (int i = 0; i < kClients; ++i) {
    ASSIGN_OR_RETURN(auto line, PacketSocketPair());
    ASSIGN_OR_RETURN(
        Child child,
        Child::Spawn({.program = "/proc/self/exe",
                      .arguments = {"node_bench", "member", daemon.directory()},
                      .descriptors = {{3, line.second.get()}}}));
    children.push_back(std::move(child));
    lines.push_back(std::move(line.first));
  }
  for (const UniqueFd& line : lines)
    AwaitReadable(line.get(), absl::Minutes(2));
  rows.push_back(
      {"daemon resident with 256 clients", ResidentMiB(daemon.pid()), "MiB"});
  lines.clear();
  const double failed =
      static_cast<double>(std::ranges::count_if(children, [](Child& child) {
        return child.Wait(absl::Minutes(2)).value_or(1) != 0;
      }));
  rows.push_back({"errors among 256 clients at once", failed, ""});
  return absl::OkStatus();
}

absl::Status MeasureSleep(Device device, Rows& rows) {
  constexpr uint64_t kBytes = 4096 * kMiB;
  const TestDaemon daemon;
  ASSIGN_OR_RETURN(LocalDevice* const gpu, LocalDeviceOf(device));
  ASSIGN_OR_RETURN(Pool pool, OpenIn(daemon.directory(), "sleeper", device));
  ASSIGN_OR_RETURN(const Tensor tensor,
                   pool.GetOrCreateTensor({"w", DType::kUInt8, {kBytes}}));
  // It stays pinned, and so allocated, until the process ends.
  void* pinned = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(pinned, kBytes, MADV_HUGEPAGE);
  std::memset(pinned, 1, kBytes);
  RETURN_IF_ERROR(gpu->Pin(pinned, kBytes));
  ASSIGN_OR_RETURN(const double up, Median(3, [&] {
                     return gpu->Copy(tensor.data(), pinned, kBytes);
                   }));
  ASSIGN_OR_RETURN(const double down, Median(3, [&] {
                     return gpu->Copy(pinned, tensor.data(), kBytes);
                   }));
  for (const bool waking : {false, true}) {
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(const TransferStats stats,
                     waking ? pool.Wake() : pool.Sleep());
    const std::string name = waking ? "wake 4 GiB" : "sleep 4 GiB";
    rows.push_back({name + ", in all",
                    absl::ToDoubleMilliseconds(absl::Now() - start), "ms"});
    rows.push_back({name + ", the copy",
                    kBytes / absl::ToDoubleSeconds(stats.copy_time) / 1e9,
                    "GB/s", "pinned copy",
                    kBytes / (waking ? up : down) / 1e9});
  }
  return absl::OkStatus();
}

absl::StatusOr<Rows> Measure(const BenchFlags& flags) {
  RaiseDescriptorLimit();
  Rows rows;
  RETURN_IF_ERROR(MeasureCachedBlocks(flags.device, rows));
  RETURN_IF_ERROR(MeasureNewSegments(flags.device, rows));
  RETURN_IF_ERROR(MeasureAttach(flags.device, rows));
  RETURN_IF_ERROR(MeasureManySegments(rows));
  RETURN_IF_ERROR(MeasureCrowd(rows));
  if (!flags.device.is_host())
    RETURN_IF_ERROR(MeasureSleep(flags.device, rows));
  return rows;
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  if (argc == 3 && std::string_view(argv[1]) == "member") {
    const absl::Status status = gpumemd::RunCrowdMember(argv[2]);
    if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
    return status.ok() ? 0 : 1;
  }
  return gpumemd::RunBench(argc, argv, "The node service", gpumemd::Measure);
}
