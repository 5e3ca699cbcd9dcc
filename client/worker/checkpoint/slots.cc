#include "client/worker/checkpoint/slots.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::checkpoint {
namespace {

const std::string& FirstTensor(const state::Table& table, size_t block) {
  return table.tensors()[table.blocks()[block].first_tensor].spec.name;
}

// Each block of a slot, by name.
std::unordered_map<std::string_view, size_t> IndexOf(const Slot* slot) {
  std::unordered_map<std::string_view, size_t> index;
  if (slot == nullptr) return index;
  const std::span blocks = slot->commit.table->blocks();
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!blocks[i].shared) index[blocks[i].name] = i;
  }
  return index;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Slots>> Slots::Create(
    Journal& journal, Device device, bool durable,
    std::vector<std::shared_ptr<Slot>> inherited) {
  std::unique_ptr<Slots> slots(new Slots(journal, device, durable));
  ASSIGN_OR_RETURN(slots->pinner_, Pinner::Create(journal.pool(), device));
  ASSIGN_OR_RETURN(slots->downloader_, Downloader::Create(device));
  for (const std::shared_ptr<Slot>& slot : inherited) {
    const std::span blocks = slot->commit.table->blocks();
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i].shared) continue;
      Replicas& own = slots->replicas_[blocks[i].name];
      if (own.bytes != blocks[i].bytes) own = {blocks[i].bytes};
      if (own.chunks[0] == slot->replicas[i]) continue;
      own.chunks[own.chunks[0] == nullptr ? 0 : 1] = slot->replicas[i];
    }
  }
  slots->slots_.assign(inherited.begin(), inherited.end());
  slots->unchecked_ = slots->slots_;
  return slots;
}

std::vector<std::shared_ptr<const Slot>> Slots::List() {
  const std::lock_guard lock(mutex_);
  return slots_;
}

bool Slots::HasVolatile() {
  const std::lock_guard lock(mutex_);
  return !volatile_.empty();
}

absl::Status Slots::Allocate(
    const state::Table& table,
    std::span<const std::pair<size_t, size_t>> blocks_and_counts) {
  std::vector<Heap::Request> requests;
  std::vector<Chunk*> places;
  std::set<size_t> resized;
  // All first replicas, then all second ones: neighbours are copied as one.
  for (const size_t which : {0, 1}) {
    for (const auto& [index, count] : blocks_and_counts) {
      const state::Block& block = table.blocks()[index];
      Replicas& own = replicas_[block.name];
      if (own.bytes != block.bytes) {
        if (own.bytes != 0) resized.insert(index);
        own = {block.bytes};
      }
      if (which >= count || own.chunks[which] != nullptr) continue;
      requests.push_back(
          {block.bytes, resized.contains(index) ? block.bytes * 3 / 2 : 0});
      places.push_back(&own.chunks[which]);
    }
  }
  if (requests.empty()) return absl::OkStatus();
  Heap& heap = journal_.replicas();
  const uint64_t missing = heap.MissingBytes(requests);
  if (missing != 0) RETURN_IF_ERROR(snapshot::CheckHostRoom(missing));
  ASSIGN_OR_RETURN(std::vector<Chunk> chunks, heap.Allocate(requests));
  for (size_t i = 0; i < places.size(); ++i) *places[i] = std::move(chunks[i]);
  return absl::OkStatus();
}

absl::Status Slots::Reserve(const state::Table& table) {
  if (!durable_) return absl::OkStatus();
  std::vector<std::pair<size_t, size_t>> wanted;
  std::set<std::string_view> names;
  for (const state::Block& block : table.blocks()) {
    wanted.emplace_back(wanted.size(), ReplicasOf(block));
    names.insert(block.name);
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(replicas_, [&](const auto& entry) {
    return !names.contains(entry.first);
  });
  return Allocate(table, wanted);
}

absl::Status Slots::Prepare(const std::function<bool()>& stop) {
  std::vector<std::span<char>> ranges;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [name, own] : replicas_) {
      for (const Chunk& chunk : own.chunks) {
        if (chunk != nullptr) ranges.emplace_back(DataOf(chunk), own.bytes);
      }
    }
  }
  RETURN_IF_ERROR(pinner_->Pin(ranges, stop));
  return CheckInherited(stop);
}

absl::Status Slots::CheckInherited(const std::function<bool()>& stop) {
  for (; !unchecked_.empty(); unchecked_.pop_back()) {
    const std::shared_ptr<const Slot>& slot = unchecked_.back();
    ASSIGN_OR_RETURN(const bool whole,
                     MatchesDigests(slot->commit, slot->data, stop));
    if (whole) continue;
    slot->blob.Erase();
    const std::lock_guard lock(mutex_);
    std::erase(slots_, slot);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<size_t>> Slots::PlaceInPool(Slot& slot,
                                                       state::CommitId keep) {
  const state::Table& table = *slot.commit.table;
  const std::lock_guard lock(mutex_);
  // Where the ranks have none in common, this rank's newest is the best bet.
  auto kept = std::ranges::find(
      slots_, keep, [](const auto& each) { return each->commit.id; });
  if (kept == slots_.end() && !slots_.empty()) --kept;
  const std::shared_ptr<const Slot> other =
      kept == slots_.end() ? nullptr : *kept;
  for (const auto& given_up : std::exchange(slots_, {})) {
    if (given_up != other) given_up->blob.Erase();
  }
  if (other != nullptr) slots_.push_back(other);

  const auto in_other = IndexOf(other.get());
  slot.replicas.resize(table.blocks().size());
  std::vector<std::pair<size_t, size_t>> wanted;
  std::vector<const Tensor*> taken;
  for (size_t i = 0; i < table.blocks().size(); ++i) {
    const state::Block& block = table.blocks()[i];
    if (block.shared) continue;
    const auto found = in_other.find(block.name);
    const size_t j = found == in_other.end() ? 0 : found->second;
    const bool like = found != in_other.end() &&
                      other->commit.table->blocks()[j].bytes == block.bytes;
    if (like && other->commit.sums[j] == slot.commit.sums[i]) {
      slot.replicas[i] = other->replicas[j];
      continue;
    }
    wanted.emplace_back(i, like ? 2 : 1);
    taken.push_back(like ? other->replicas[j].get() : nullptr);
  }
  RETURN_IF_ERROR(Allocate(table, wanted));
  std::vector<size_t> changed;
  for (const auto& [i, count] : wanted) {
    const auto& chunks = replicas_[table.blocks()[i].name].chunks;
    slot.replicas[i] = chunks[chunks[0].get() == taken[changed.size()] ? 1 : 0];
    changed.push_back(i);
  }
  for (const Chunk& chunk : slot.replicas) slot.data.push_back(DataOf(chunk));
  return changed;
}

absl::StatusOr<std::vector<size_t>> Slots::PlaceInBuffer(Slot& slot) {
  const state::Table& table = *slot.commit.table;
  std::vector<bool> needed;
  std::vector<size_t> own;
  for (const state::Block& block : table.blocks()) {
    if (!block.shared) own.push_back(needed.size());
    needed.push_back(!block.shared);
  }
  ASSIGN_OR_RETURN(slot.memory, AllocateBlocks(table, slot.data, needed));
  return own;
}

absl::StatusOr<std::shared_ptr<const Slot>> Slots::Fill(const Order& order,
                                                        TransferCost& cost) {
  auto slot = std::make_shared<Slot>(
      Slot{.commit = order.cell->commit, .stored = order.cell->stored});
  const state::Table& table = *slot->commit.table;
  ASSIGN_OR_RETURN(
      std::vector<size_t> changed,
      durable_ ? PlaceInPool(*slot, order.keep) : PlaceInBuffer(*slot));
  Downloader::Job job = {.after_urgent = order.after_volatile,
                         .after_all = order.after_all};
  {
    const std::lock_guard lock(mutex_);
    job.urgent =
        std::ranges::stable_partition(
            changed,
            [&](size_t i) { return volatile_.contains(FirstTensor(table, i)); })
            .begin() -
        changed.begin();
  }
  std::vector<std::span<char>> ranges;
  for (const size_t i : changed) {
    const state::Block& block = table.blocks()[i];
    job.moves.push_back(
        {slot->data[i], order.homes[i], block.bytes, block.on_host});
    ranges.emplace_back(slot->data[i], block.bytes);
  }
  RETURN_IF_ERROR(pinner_->Pin(ranges));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> digests,
                   downloader_->Run(job, *pinner_, cost));

  std::string spoilt;
  for (size_t at = 0; at < changed.size(); ++at) {
    if (digests[at] == slot->commit.sums[changed[at]].digest) continue;
    const std::lock_guard lock(mutex_);
    const std::string& name = FirstTensor(table, changed[at]);
    volatile_.insert(name);
    if (spoilt.empty()) spoilt = name;
  }
  if (!spoilt.empty()) {
    return absl::AbortedError(
        absl::StrCat(Quote(spoilt), " was changed after the commit of step ",
                     slot->commit.step, ", before it had been copied"));
  }
  if (!durable_) return slot;
  RETURN_IF_ERROR(journal_.WriteSlot(*slot));
  const std::lock_guard lock(mutex_);
  slots_.push_back(slot);
  return slot;
}

}  // namespace gpumemd::checkpoint
