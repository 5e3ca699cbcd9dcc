#include "client/worker/checkpoint/journal.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/worker/backend/backend.h"
#include "client/worker/state/digester.h"
#include "platform/local_device.h"
#include "platform/status_macros.h"

namespace gpumemd::checkpoint {
namespace {

using kernels::Sums;

constexpr char kHeaderTensor[] = "run/header";

// Starts a cell's blob and a slot's. Then come the state, and after that a
// cell's cpu_bytes, or a slot's sums and the names of its replicas.
struct CommitWords {
  uint64_t sequence;
  uint64_t branch;
  uint64_t step;
  int64_t unix_nanos;
  uint64_t table;  // Its blob's checksum.
  uint64_t state_bytes;
};

CommitWords WordsOf(const state::Commit& commit, const StoredTable& stored) {
  return {commit.id.sequence,
          commit.id.branch,
          commit.step,
          absl::ToUnixNanos(commit.time),
          stored.blob.checksum(),
          commit.state.size()};
}

// Takes the words and the state off `bytes`. Returns the table's checksum.
std::optional<uint64_t> TakeCommit(std::string_view& bytes,
                                   state::Commit& commit) {
  CommitWords words = {};
  if (bytes.size() < sizeof(words)) return std::nullopt;
  std::memcpy(&words, bytes.data(), sizeof(words));
  bytes.remove_prefix(sizeof(words));
  if (bytes.size() < words.state_bytes) return std::nullopt;
  commit = {.id = {words.sequence, words.branch},
            .step = words.step,
            .time = absl::FromUnixNanos(words.unix_nanos),
            .state = std::string(bytes.substr(0, words.state_bytes))};
  bytes.remove_prefix(words.state_bytes);
  return words.table;
}

// A line for each. A name has no control character.
std::string NamesOf(std::span<const Chunk> chunks) {
  std::string names;
  for (const Chunk& chunk : chunks) {
    absl::StrAppend(&names, chunk ? chunk->spec().name : kNoChunk, "\n");
  }
  return names;
}

std::vector<std::string> SplitNames(std::string_view names) {
  return absl::StrSplit(absl::string_view(names.data(), names.size()), '\n',
                        absl::SkipEmpty());
}

// Where a cell's sums follow a blob of that length.
uint64_t SumsOffset(uint64_t length) {
  return RoundUp(sizeof(Blob::Words) + length, 128);
}

uint64_t CellBytes(uint64_t length, const state::Table& table) {
  return SumsOffset(length) + table.blocks().size() * sizeof(Sums);
}

// If none is free, this makes `count` at once, with room to grow.
absl::StatusOr<Chunk> ChunkOfAtLeast(Heap& heap, uint64_t bytes, size_t count,
                                     uint64_t least) {
  if (Chunk free = heap.TakeFree(bytes)) return free;
  const std::vector<Heap::Request> requests(
      count, {.bytes = bytes, .capacity = std::max(least, 2 * bytes)});
  ASSIGN_OR_RETURN(std::vector<Chunk> chunks, heap.Allocate(requests));
  return std::move(chunks[0]);
}

uint64_t ChecksumOf(const char* data, uint64_t length) {
  return (state::DigestOf(data, length) + length) | 1;  // Never 0.
}

}  // namespace

void Blob::Write(std::initializer_list<std::string_view> pieces) {
  Erase();
  Store(words().seal, 0);
  Store(words().usable, 0);
  char* const begin = DataOf(chunk_) + sizeof(Words);
  char* end = begin;
  for (const std::string_view piece : pieces) {
    end = std::copy(piece.begin(), piece.end(), end);
  }
  Store(words().length, end - begin);
  checksum_ = ChecksumOf(begin, end - begin);
  Set(&Words::checksum);
}

std::string Blob::Read() {
  if (chunk_->bytes() < sizeof(Words)) return "";
  checksum_ = std::atomic_ref(words().checksum).load();
  const uint64_t length = std::atomic_ref(words().length).load();
  if (checksum_ == 0 || length > chunk_->bytes() - sizeof(Words)) return "";
  std::string bytes(DataOf(chunk_) + sizeof(Words), length);
  return ChecksumOf(bytes.data(), length) == checksum_ ? bytes : "";
}

void Blob::Erase() const { Store(words().checksum, 0); }

bool Blob::Holds(uint64_t Words::* word) const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return std::atomic_ref(words().*word).load() == checksum_;
}

state::Lineage Header::LineageAt(std::string name, uint64_t step) const {
  return {.name = std::move(name),
          .job = job,
          .branch = branch,
          .step = step,
          .ranks = static_cast<int>(ranks),
          .history = histories[history_count % 2]};
}

void Header::SetHistory(const state::History& history) {
  histories[(history_count + 1) % 2] = history;
  Store(history_count, history_count + 1);
}

Journal::Journal(const Pool& pool, std::span<const Tensor> tensors)
    : pool_(pool),
      tables_(pool, "run/table/", tensors),
      cells_(pool, "run/commit/", tensors),
      slots_(pool, "run/slot/", tensors),
      replicas_(pool, "run/copy/", tensors) {
  for (const Tensor& tensor : tensors) {
    const std::string& name = tensor.spec().name;
    if (name == kHeaderTensor && tensor.bytes() >= sizeof(Header)) {
      header_ = static_cast<Header*>(tensor.data());
    } else if (name == kJobStatusTensor &&
               tensor.bytes() >= sizeof(JobStatus)) {
      status_ = static_cast<JobStatus*>(tensor.data());
    }
  }
}

absl::StatusOr<std::unique_ptr<Journal>> Journal::Open(Pool pool) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, pool.ListTensors());
  std::unique_ptr<Journal> journal(new Journal(pool, tensors));
  const Header* header = journal->header_;
  if (!tensors.empty() && (header == nullptr || journal->status_ == nullptr ||
                           header->format > kJobFormat)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its state has a later format than ", kJobFormat,
        ", or is no job's; upgrade gpumemd, or pass `fresh` to start over"));
  }
  return journal;
}

absl::Status Journal::Create() {
  const TensorSpec specs[] = {
      {kHeaderTensor, DType::kUInt64, {sizeof(Header) / 8}},
      {kJobStatusTensor, DType::kUInt64, {sizeof(JobStatus) / 8}}};
  ASSIGN_OR_RETURN(const auto tensors, pool_.GetOrCreateTensors(specs));
  header_ = static_cast<Header*>(tensors[0].data());
  status_ = static_cast<JobStatus*>(tensors[1].data());
  Store(header_->format, kJobFormat);
  return absl::OkStatus();
}

void Journal::SetStatus(uint64_t safe_step, absl::Time committed) {
  std::atomic_ref(status_->safe_unix_nanos).store(absl::ToUnixNanos(committed));
  Store(status_->safe_step_plus_one, safe_step + 1);
}

void Journal::SetHasHostCopy(bool has) {
  Store(status_->has_host_copy, has ? 1 : 0);
}

std::shared_ptr<const StoredTable> Journal::FindTable(uint64_t checksum,
                                                      Tables& known) {
  const auto [entry, is_new] = known.try_emplace(checksum);
  if (!is_new) return entry->second;
  for (const Chunk& chunk : tables_.All()) {
    Blob blob(chunk);
    const std::string bytes = blob.Read();
    // The names of the homes, a NUL, and the table.
    const size_t end = bytes.find('\0');
    if (blob.checksum() != checksum || end == std::string::npos) continue;
    auto table = state::Table::Decode(std::string_view(bytes).substr(end + 1));
    std::vector<std::string> homes = SplitNames({bytes.data(), end});
    if (!table.ok() || homes.size() != (*table)->blocks().size()) continue;
    entry->second = std::make_shared<StoredTable>(
        StoredTable{*std::move(table), std::move(homes), std::move(blob)});
    break;
  }
  return entry->second;
}

Journal::Contents Journal::Read() {
  Contents contents;
  Tables tables;
  // Fills what a cell and a slot share, and returns the bytes that follow.
  const auto read = [&](const Chunk& chunk,
                        auto& into) -> std::optional<std::string> {
    into.blob = Blob(chunk);
    const std::string bytes = into.blob.Read();
    std::string_view rest = bytes;
    const std::optional<uint64_t> table = TakeCommit(rest, into.commit);
    if (table) into.stored = FindTable(*table, tables);
    if (into.stored == nullptr) return std::nullopt;
    into.commit.table = into.stored->table;
    return std::string(rest);
  };
  for (const Chunk& chunk : cells_.All()) {
    auto cell = std::make_shared<Cell>();
    std::optional<std::string> rest = read(chunk, *cell);
    if (!rest) continue;
    cell->cpu_bytes = *std::move(rest);
    const uint64_t length = sizeof(CommitWords) + cell->commit.state.size() +
                            cell->cpu_bytes.size();
    const state::Table& table = *cell->commit.table;
    if (CellBytes(length, table) > chunk->bytes()) continue;
    if (cell->blob.Holds(&Blob::Words::seal)) {
      cell->sums = reinterpret_cast<Sums*>(DataOf(chunk) + SumsOffset(length));
      cell->commit.sums.assign(cell->sums, cell->sums + table.blocks().size());
    }
    if (cell->blob.Unchanged()) contents.cells.push_back(std::move(cell));
  }
  for (const Chunk& chunk : slots_.All()) {
    auto slot = std::make_shared<Slot>();
    const std::optional<std::string> rest = read(chunk, *slot);
    if (!rest) continue;
    const std::span blocks = slot->commit.table->blocks();
    slot->commit.sums.resize(blocks.size());
    const size_t used =
        rest->copy(reinterpret_cast<char*>(slot->commit.sums.data()),
                   blocks.size() * sizeof(Sums));
    for (const std::string& name : SplitNames(rest->substr(used))) {
      Chunk replica = replicas_.Find(name);
      const size_t index = slot->data.size();
      if (index == blocks.size() ||
          (!blocks[index].shared &&
           (replica == nullptr || replica->bytes() < blocks[index].bytes))) {
        break;
      }
      slot->data.push_back(DataOf(replica));
      slot->replicas.push_back(std::move(replica));
    }
    if (slot->data.size() == blocks.size()) {
      contents.slots.push_back(std::move(slot));
    }
  }
  const auto id = [](const auto& each) { return each->commit.id; };
  std::ranges::sort(contents.cells, {}, id);
  std::ranges::sort(contents.slots, {}, id);
  return contents;
}

absl::StatusOr<std::shared_ptr<const StoredTable>> Journal::WriteTable(
    std::shared_ptr<const state::Table> table, std::vector<std::string> homes) {
  const std::string names = absl::StrJoin(homes, "\n") + '\0';
  const std::string encoded = table->Encode();
  ASSIGN_OR_RETURN(
      Chunk chunk,
      ChunkOfAtLeast(tables_,
                     sizeof(Blob::Words) + names.size() + encoded.size(),
                     /*count=*/4, /*least=*/16 << 10));
  auto stored = std::make_shared<StoredTable>(
      StoredTable{std::move(table), std::move(homes), Blob(std::move(chunk))});
  stored->blob.Write({names, encoded});
  return stored;
}

absl::Status Journal::WriteCell(Cell& cell, std::span<char* const> data) {
  const state::Commit& commit = cell.commit;
  const std::span blocks = commit.table->blocks();
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (IsInCell(blocks[i])) cell.cpu_bytes.append(data[i], blocks[i].bytes);
  }
  const uint64_t length =
      sizeof(CommitWords) + commit.state.size() + cell.cpu_bytes.size();
  // Besides the queued ones: the last usable one, one that is being copied, and
  // this one.
  ASSIGN_OR_RETURN(Chunk chunk,
                   ChunkOfAtLeast(cells_, CellBytes(length, *commit.table),
                                  kDepth + 3, /*least=*/128 << 10));
  cell.sums = reinterpret_cast<Sums*>(DataOf(chunk) + SumsOffset(length));
  cell.blob = Blob(std::move(chunk));
  cell.blob.Write(
      {BytesOf(WordsOf(commit, *cell.stored)), commit.state, cell.cpu_bytes});
  return absl::OkStatus();
}

absl::Status Journal::WriteSlot(Slot& slot) {
  const state::Commit& commit = slot.commit;
  const std::string_view sums = AsBytes<Sums>(commit.sums);
  const std::string names = NamesOf(slot.replicas);
  const uint64_t bytes = sizeof(Blob::Words) + sizeof(CommitWords) +
                         commit.state.size() + sums.size() + names.size();
  ASSIGN_OR_RETURN(Chunk chunk, ChunkOfAtLeast(slots_, bytes, /*count=*/3,
                                               /*least=*/128 << 10));
  slot.blob = Blob(std::move(chunk));
  slot.blob.Write(
      {BytesOf(WordsOf(commit, *slot.stored)), commit.state, sums, names});
  return absl::OkStatus();
}

}  // namespace gpumemd::checkpoint
