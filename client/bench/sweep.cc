#include <algorithm>
#include <array>
#include <chrono>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "client/bench/bench.h"
#include "client/bench/buffer.h"
#include "gpumemd/client.h"
#include "gpumemd/registration.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::bench {
namespace {

constexpr std::array kPathNames = {"not used", "unknown", "staged",   "network",
                                   "peer",     "NVLS",    "symmetric"};
// In no input, and in no result.
constexpr int kPoison = 127;

// What a rank sends. Sums stay exact in every type, for any number of ranks.
int Input(int rank, uint64_t i) {
  return rank < 32 ? static_cast<int>((i + uint64_t{7} * rank) % kPeriod % 4)
                   : 0;
}

absl::StatusOr<DType> TypeOf(const std::string& name) {
  const std::map<std::string, std::string> own_names = {
      {"half", "float16"}, {"float", "float32"}, {"double", "float64"}};
  return ParseDType(own_names.contains(name) ? own_names.at(name) : name);
}

// One collective, at one size and in one of its two forms.
class Trial {
 public:
  Trial(Communicator& group, const Options& options, DType dtype,
        uint64_t bytes)
      : group_(group), options_(options), dtype_(dtype) {
    const std::string& name = options.collective;
    send_parts_ = name == "reduce_scatter" || name == "alltoall" ? size() : 1;
    receive_parts_ = name == "all_gather" || name == "alltoall" ? size() : 1;
    count_ = bytes / DTypeSize(dtype) / std::max(send_parts_, receive_parts_);
    op_ = options.op == "min"   ? ReduceOp::kMin
          : options.op == "max" ? ReduceOp::kMax
                                : ReduceOp::kSum;
  }

  absl::StatusOr<Row> Measure(char* first, char* second,
                              absl::FunctionRef<void()> between_forms) {
    Row row = {PartBytes() * std::max(send_parts_, receive_parts_), count_};
    if (!Is("broadcast")) {
      ASSIGN_OR_RETURN(row.out_of_place, Time(row.bytes, first, second));
    }
    between_forms();
    if (!Is("alltoall")) {
      char* own = first + group_.rank() * PartBytes();
      ASSIGN_OR_RETURN(row.in_place,
                       Time(row.bytes, Is("all_gather") ? own : first,
                            Is("reduce_scatter") ? own : first));
    }
    return row;
  }

 private:
  int size() const { return group_.size(); }
  bool Is(const char* name) const { return options_.collective == name; }
  uint64_t PartBytes() const { return count_ * DTypeSize(dtype_); }

  absl::Status Call(char* send, char* receive) {
    if (Is("all_reduce")) {
      return group_.AllReduce(send, receive, count_, dtype_, op_);
    }
    if (Is("reduce_scatter")) {
      return group_.ReduceScatter(send, receive, count_, dtype_, op_);
    }
    if (Is("all_gather"))
      return group_.AllGather(send, receive, count_, dtype_);
    if (Is("alltoall")) return group_.AllToAll(send, receive, count_, dtype_);
    return group_.Broadcast(receive, count_, dtype_, options_.root);
  }

  int Expected(int part, uint64_t i) const {
    if (Is("broadcast")) return Input(options_.root, i);
    if (send_parts_ > 1) i += group_.rank() * count_;
    if (Is("all_gather") || Is("alltoall")) return Input(part, i);
    int result = Input(0, i);
    for (int rank = 1; rank < size(); ++rank) {
      const int value = Input(rank, i);
      result = op_ == ReduceOp::kMin   ? std::min(result, value)
               : op_ == ReduceOp::kMax ? std::max(result, value)
                                       : result + value;
    }
    return result;
  }

  absl::Status Fill(char* send, char* receive) const {
    const Buffer input = {group_.device(), dtype_, send, count_ * send_parts_};
    const Buffer output = {group_.device(), dtype_, receive,
                           count_ * receive_parts_};
    RETURN_IF_ERROR(output.Fill([](uint64_t) { return kPoison; }));
    return input.Fill([&](uint64_t i) { return Input(group_.rank(), i); });
  }

  absl::StatusOr<uint64_t> CountWrong(char* send, char* receive) {
    RETURN_IF_ERROR(Fill(send, receive));
    RETURN_IF_ERROR(group_.Barrier());
    RETURN_IF_ERROR(Call(send, receive));
    RETURN_IF_ERROR(group_.Barrier());
    uint64_t wrong = 0;
    for (int part = 0; part < receive_parts_; ++part) {
      const Buffer output = {group_.device(), dtype_,
                             receive + part * PartBytes(), count_};
      ASSIGN_OR_RETURN(const uint64_t found, output.CountWrong([&](uint64_t i) {
        return Expected(part, i);
      }));
      wrong += found;
    }
    return wrong;
  }

  absl::StatusOr<Timing> Time(uint64_t bytes, char* send, char* receive) {
    RETURN_IF_ERROR(Fill(send, receive));
    RETURN_IF_ERROR(group_.Barrier());
    for (int i = 0; i < options_.warmups; ++i) {
      RETURN_IF_ERROR(Call(send, receive));
    }
    RETURN_IF_ERROR(group_.Barrier());
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < options_.iterations; ++i) {
      RETURN_IF_ERROR(Call(send, receive));
    }
    RETURN_IF_ERROR(group_.Synchronize());
    const std::chrono::duration<double, std::micro> took =
        std::chrono::steady_clock::now() - start;

    Timing timing = {took.count() / options_.iterations};
    ASSIGN_OR_RETURN(Communicator host, group_.On(Device::Host()));
    RETURN_IF_ERROR(host.AllReduce(&timing.microseconds, &timing.microseconds,
                                   1, DType::kFloat64, ReduceOp::kMean));
    const double share = (size() - 1.0) / size();
    timing.algorithm_bandwidth =
        static_cast<double>(bytes) / timing.microseconds / 1e3;
    timing.bus_bandwidth =
        timing.algorithm_bandwidth * (Is("all_reduce")  ? 2 * share
                                      : Is("broadcast") ? 1
                                                        : share);
    if (!options_.check) return timing;
    ASSIGN_OR_RETURN(timing.wrong, CountWrong(send, receive));
    RETURN_IF_ERROR(host.AllReduce(&*timing.wrong, 1, DType::kUInt64));
    return timing;
  }

  Communicator& group_;
  const Options& options_;
  DType dtype_;
  ReduceOp op_;
  int send_parts_;
  int receive_parts_;
  uint64_t count_;  // In one part.
};

// Two buffers of the largest size.
struct Memory {
  std::optional<BufferReport> Report() const {
    if (!registration) return std::nullopt;
    const std::vector<BufferReport> reports = registration->Report();
    if (reports.empty()) return std::nullopt;
    return reports.front();
  }

  std::shared_ptr<void> plain;
  std::optional<Tensor> tensor;
  std::optional<Registration> registration;
};

absl::StatusOr<Memory> Allocate(Communicator& group, const Options& options,
                                const std::string& buffers, uint64_t bytes) {
  Memory memory;
  if (buffers == "plain") {
    ASSIGN_OR_RETURN(memory.plain, AllocatePlain(group.device(), bytes));
    return memory;
  }
  // Containers can have the same process ids.
  const std::string name =
      absl::StrCat(options.pool_prefix, buffers, "-", RandomToken());
  ASSIGN_OR_RETURN(Client client, Client::Connect({options.directory}));
  ASSIGN_OR_RETURN(Pool pool,
                   client.OpenPool(name, group.device(), {.adopt = true}));
  ASSIGN_OR_RETURN(
      memory.tensor,
      pool.GetOrCreateTensor(
          {"buffers", DType::kUInt8, {static_cast<int64_t>(bytes)}}));
  ASSIGN_OR_RETURN(
      memory.registration,
      Registration::Create(pool, group, {.symmetric = buffers == "symmetric"}));
  return memory;
}

}  // namespace

uint64_t WrongIn(const Sweep& sweep) {
  uint64_t wrong = 0;
  for (const Row& row : sweep.rows) {
    for (const auto& timing : {row.out_of_place, row.in_place}) {
      if (timing) wrong += timing->wrong.value_or(0);
    }
  }
  return wrong;
}

std::string NameOf(BufferPath path) {
  return kPathNames.at(static_cast<size_t>(path));
}

std::string PathOf(const Sweep& sweep) {
  if (!sweep.report) return "";
  const std::string& reason = sweep.report->reason;
  return NameOf(sweep.report->path) +
         (reason.empty() ? "" : " (" + reason + ")");
}

absl::StatusOr<Sweep> RunSweep(Communicator& group, const Options& options,
                               const std::string& buffers) {
  constexpr uint64_t kPage = 2 << 20;
  const uint64_t each = (options.max_bytes / kPage + 1) * kPage;
  ASSIGN_OR_RETURN(const DType dtype, TypeOf(options.type));
  ASSIGN_OR_RETURN(Memory memory, Allocate(group, options, buffers, 2 * each));
  auto* data = static_cast<char*>(memory.tensor ? memory.tensor->data()
                                                : memory.plain.get());
  Sweep sweep = {buffers};
  for (uint64_t bytes = options.min_bytes; bytes <= options.max_bytes;
       bytes = options.step_factor > 1
                   ? std::max<uint64_t>(bytes * options.step_factor, 1)
                   : bytes + options.step_bytes) {
    ASSIGN_OR_RETURN(
        sweep.rows.emplace_back(),
        Trial(group, options, dtype, bytes).Measure(data, data + each, [&] {
          sweep.earlier_report = memory.Report();
        }));
  }
  sweep.report = memory.Report();
  RETURN_IF_ERROR(group.Barrier());
  if (memory.registration) RETURN_IF_ERROR(memory.registration->End());
  return sweep;
}

}  // namespace gpumemd::bench
