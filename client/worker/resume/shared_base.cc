#include "client/worker/resume/shared_base.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "client/memory/spec_text.h"
#include "client/worker/checkpoint/transfer.h"
#include "client/worker/resume/job_pools.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::resume {
namespace {

using checkpoint::Chunk;

// How much of a shared weight is compared with a file at a time.
constexpr uint64_t kCompareBytes = 64 << 20;

const StateTensor& TensorOf(const state::Table& table, size_t block) {
  return table.tensors()[table.blocks()[block].first_tensor];
}

// Finds shared tensors, and opens each of their pools once.
class Finder {
 public:
  explicit Finder(Client& client, std::string owner = "")
      : client_(client), owner_(std::move(owner)) {}

  absl::StatusOr<Tensor> Find(const state::Table& table, size_t block) {
    const StateTensor& tensor = TensorOf(table, block);
    absl::StatusOr<Tensor> found = Find(tensor);
    if (found.ok() && found->bytes() != table.blocks()[block].bytes) {
      found = absl::FailedPreconditionError(
          "there it is " + DescribeSpec(found->spec()) + ", not " +
          DescribeSpec(tensor.spec));
    }
    RETURN_IF_ERROR(WithContext(
        found.status(), Quote(tensor.spec.name) + " is shared from pool " +
                            Quote(tensor.shared_pool) +
                            ", which must be loaded on this node"));
    return found;
  }

 private:
  absl::StatusOr<Tensor> Find(const StateTensor& tensor) {
    auto pool = pools_.find(tensor.shared_pool);
    if (pool == pools_.end()) {
      ASSIGN_OR_RETURN(Pool opened,
                       OpenToRead(client_, tensor.shared_pool, owner_));
      pool = pools_.emplace(tensor.shared_pool, std::move(opened)).first;
    }
    return pool->second.FindTensor(tensor.shared_name);
  }

  Client& client_;
  std::string owner_;
  std::map<std::string, Pool> pools_;
};

}  // namespace

absl::StatusOr<SharedHomes> MapShared(Client& client, Device device,
                                      const state::Table& table,
                                      const Placement* previous) {
  const auto key = [](const state::Table& of, size_t block) {
    const StateTensor& tensor = TensorOf(of, block);
    return std::tuple(tensor.shared_pool, tensor.shared_name,
                      of.blocks()[block].bytes);
  };
  std::map<decltype(key(table, 0)), Chunk> known;
  for (size_t i = 0; previous != nullptr && i < previous->homes.size(); ++i) {
    if (!previous->table->blocks()[i].shared) continue;
    known[key(*previous->table, i)] = previous->homes[i];
  }
  Finder finder(client);
  SharedHomes homes(table.blocks().size());
  for (size_t i = 0; i < homes.size(); ++i) {
    const state::Block& block = table.blocks()[i];
    if (!block.shared) continue;
    Chunk& home = known[key(table, i)];
    if (home == nullptr) {
      ASSIGN_OR_RETURN(Tensor found, finder.Find(table, i));
      home = std::make_shared<const Tensor>(std::move(found));
    }
    if (home->device() != (block.on_host ? Device::Host() : device)) {
      return absl::InvalidArgumentError(
          Quote(block.name) + " is shared from a pool on " +
          home->device().ToString() + "; load it on the job's device");
    }
    homes[i] = home;
  }
  return homes;
}

SharedHomes SharedHomesOf(const Placement& placement) {
  SharedHomes homes(placement.homes.size());
  for (size_t i = 0; i < homes.size(); ++i) {
    if (placement.table->blocks()[i].shared) homes[i] = placement.homes[i];
  }
  return homes;
}

absl::Status CheckSharedAddresses(const state::Table& table,
                                  const SharedHomes& homes,
                                  std::span<void* const> data) {
  for (size_t i = 0; i < data.size(); ++i) {
    const size_t block = table.block_of(i);
    if (!table.blocks()[block].shared || data[i] == nullptr ||
        data[i] == homes[block]->data()) {
      continue;
    }
    const StateTensor& tensor = table.tensors()[i];
    return absl::FailedPreconditionError(
        Quote(tensor.spec.name) + " does not lie in pool " +
        Quote(tensor.shared_pool) +
        ", which may have been replaced; load the model again");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Placement>> JoinShared(
    const LiveCommit& found, const state::Table& table,
    const SharedHomes& shared, state::Digester& digester, Stream stream) {
  const state::Table& stored = *found.placement->table;
  if (std::ranges::none_of(stored.blocks(), &state::Block::shared)) {
    return found.placement;
  }
  const auto refuse = [&](size_t block, const char* how) {
    return absl::FailedPreconditionError(
        Quote(TensorOf(stored, block).spec.name) + how +
        ". The job's state is untouched: load the model that it began with, "
        "use another name, or pass `fresh` to start over");
  };
  std::map<std::string_view, Chunk> given;
  for (size_t i = 0; i < shared.size(); ++i) {
    given[TensorOf(table, i).spec.name] = shared[i];
  }
  auto joined = std::make_shared<Placement>(*found.placement);
  std::vector<char*> data(stored.blocks().size());
  for (size_t i = 0; i < data.size(); ++i) {
    const state::Block& block = stored.blocks()[i];
    if (!block.shared) continue;
    const Chunk& home = given[TensorOf(stored, i).spec.name];
    if (home == nullptr || home->bytes() != block.bytes ||
        (block.on_host && !home->device().is_host())) {
      return refuse(i,
                    " was shared, so the job has no copy of it, and it is not "
                    "shared now");
    }
    joined->homes[i] = home;
    joined->data[i] = data[i] = checkpoint::DataOf(home);
  }
  RETURN_IF_ERROR(digester.Plan(stored, data, stream));
  ASSIGN_OR_RETURN(const auto sums, digester.Take(stream));
  for (size_t i = 0; i < data.size(); ++i) {
    if (data[i] != nullptr &&
        sums[i].digest != found.cell->commit.sums[i].digest) {
      return refuse(i, " is shared, and has other values than the job had");
    }
  }
  return joined;
}

absl::Status CompareShared(const snapshot::Reader& reader,
                           std::span<const snapshot::Piece> pieces,
                           const SharedHomes& shared,
                           const snapshot::Progress& progress) {
  std::set<const void*> homes;
  Device device = Device::Host();
  uint64_t total = 0;
  for (const Chunk& home : shared) {
    if (home == nullptr) continue;
    homes.insert(home->data());
    total += home->bytes();
    if (device.is_host()) device = home->device();
  }
  if (homes.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto copier, snapshot::Copier::Create(device));
  const uint64_t most = std::min(total, kCompareBytes);
  ASSIGN_OR_RETURN(const Scratch memory, copier->AllocateOnHost(2 * most));
  char* const saved = memory.get();
  char* const mapped = memory.get() + most;
  uint64_t done = 0;
  for (const snapshot::Piece& piece : pieces) {
    if (!homes.contains(piece.data)) continue;
    for (uint64_t at = 0; at < piece.bytes; at += most) {
      snapshot::Piece part = piece;
      part.offset += at;
      part.bytes = std::min(most, piece.bytes - at);
      part.data = saved;
      RETURN_IF_ERROR(reader.Load({&part, 1}, Device::Host(), nullptr));
      RETURN_IF_ERROR(copier->Copy(mapped, piece.data + at, part.bytes));
      RETURN_IF_ERROR(copier->Wait());
      if (std::memcmp(saved, mapped, part.bytes) != 0) {
        return absl::FailedPreconditionError(
            "it has other values of " + Quote(piece.name) +
            " than the shared pool; load the model that the job had, or give "
            "the job weights of its own, which the snapshot then replaces");
      }
      RETURN_IF_ERROR(snapshot::Report(progress, done += part.bytes, total));
    }
  }
  return absl::OkStatus();
}

absl::Status FetchShared(Client& client, const std::string& owner,
                         const std::vector<bool>& wanted,
                         checkpoint::Slot& slot) {
  if (std::ranges::count(wanted, true) == 0) return absl::OkStatus();
  const state::Table& table = *slot.commit.table;
  std::vector<char*> data;
  ASSIGN_OR_RETURN(std::shared_ptr<void> memory,
                   checkpoint::AllocateBlocks(table, data, wanted));
  Finder finder(client, owner);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    ASSIGN_OR_RETURN(const Tensor home, finder.Find(table, i));
    ASSIGN_OR_RETURN(const auto copier,
                     snapshot::Copier::Create(home.device()));
    RETURN_IF_ERROR(copier->Copy(data[i], home.data(), home.bytes()));
    RETURN_IF_ERROR(copier->Wait());
    slot.data[i] = data[i];
  }
  slot.memory = std::make_shared<std::array<std::shared_ptr<void>, 2>>(
      std::array{std::move(slot.memory), std::move(memory)});
  ASSIGN_OR_RETURN(const bool same,
                   checkpoint::MatchesDigests(slot.commit, data));
  if (same) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the pool of its shared weights has other values than the job had; load "
      "the model that it began with");
}

}  // namespace gpumemd::resume
