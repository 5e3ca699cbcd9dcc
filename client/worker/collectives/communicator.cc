#include "gpumemd/communicator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/worker/collectives/collectives.h"
#include "client/worker/collectives/group.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

using Kind = Collective::Kind;

constexpr std::array kReducible = {
    DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64,
    DType::kInt8,    DType::kUInt8,    DType::kInt32,   DType::kUInt32,
    DType::kInt64,   DType::kUInt64};
constexpr std::array kVerbs = {"sum", "average", "take the least of",
                               "take the greatest of", "multiply"};
// More than any address space holds.
constexpr uint64_t kMaxBytes = uint64_t{1} << 56;

bool Reduces(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kReduce ||
         kind == Kind::kReduceScatter;
}

absl::Status CheckRank(int rank, int size) {
  if (rank >= 0 && rank < size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "there is no rank %d in a group of %d; ranks count from 0", rank, size));
}

absl::Status CheckTypes(const Collective& call) {
  if (DTypeSize(call.dtype) == 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d is not a dtype; use one of DType", static_cast<int>(call.dtype)));
  }
  if (!Reduces(call.kind)) return absl::OkStatus();
  const auto op = static_cast<size_t>(call.op);
  if (op >= kVerbs.size()) {
    return absl::InvalidArgumentError(
        "unknown reduction; use sum, mean, min, max or product");
  }
  if (std::ranges::count(kReducible, call.dtype) > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "cannot %s %s; use float16, bfloat16, float32, float64, or an integer "
      "of 8, 32 or 64 bits",
      kVerbs[op], std::string(DTypeName(call.dtype))));
}

absl::Status CheckBuffers(const Collective& call, int rank, int size) {
  const uint64_t element = DTypeSize(call.dtype);
  if (call.count > kMaxBytes / element / size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d elements cannot fit in memory; check the count", call.count));
  }
  const uint64_t part = call.count * element;
  uint64_t sent = part;
  uint64_t received = part;
  const auto send = reinterpret_cast<uintptr_t>(call.send);
  const auto receive = reinterpret_cast<uintptr_t>(call.receive);
  bool in_place = send == receive;
  if (call.kind == Kind::kReduce && rank != call.root) {
    received = 0;
  } else if (call.kind == Kind::kAllGather) {
    received *= size;
    in_place = send == receive + rank * part;
  } else if (call.kind == Kind::kReduceScatter) {
    sent *= size;
    in_place = receive == send + rank * part;
  } else if (call.kind == Kind::kAllToAll) {
    sent = received = part * size;
    in_place = false;
  } else if (call.kind == Kind::kSendReceive) {
    sent = call.to < 0 ? 0 : part;
    received = call.from < 0 ? 0 : part;
    in_place = false;
  }
  if ((sent > 0 && send == 0) || (received > 0 && receive == 0)) {
    return absl::InvalidArgumentError("data is null");
  }
  if (!in_place && sent > 0 && received > 0 && send < receive + received &&
      receive < send + sent) {
    return absl::InvalidArgumentError(
        "the input and the output overlap; use separate buffers");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Communicator> Communicator::Create(
    Device device, const CommunicatorOptions& options) {
  RETURN_IF_ERROR(CheckRank(options.rank, options.size));
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the timeout must be above zero");
  }
  ASSIGN_OR_RETURN(auto group, JoinNativeGroup(options));
  return Bind(std::move(group), device);
}

absl::StatusOr<Communicator> Communicator::Wrap(
    Device device, std::unique_ptr<ExternalGroup> group) {
  if (group == nullptr) return absl::InvalidArgumentError("the group is null");
  RETURN_IF_ERROR(CheckRank(group->rank(), group->size()));
  return Bind(WrapExternalGroup(std::move(group)), device);
}

absl::StatusOr<Communicator> Communicator::Alone(Device device) {
  return Bind(WrapExternalGroup(nullptr), device);
}

absl::StatusOr<Communicator> Communicator::Bind(std::shared_ptr<Group> group,
                                                Device device) {
  ASSIGN_OR_RETURN(Collectives * collectives, group->On(device));
  return Communicator(std::move(group), device, collectives);
}

Communicator::Communicator(std::shared_ptr<Group> group, Device device,
                           Collectives* collectives)
    : group_(std::move(group)), device_(device), collectives_(collectives) {}

int Communicator::rank() const { return collectives_->rank(); }
int Communicator::size() const { return collectives_->size(); }
std::string Communicator::backend() const { return collectives_->Name(); }
absl::Status Communicator::status() const { return group_->status(); }
void Communicator::Close() { group_->Close(); }
void Communicator::Abort() { group_->Abort(); }

absl::StatusOr<Placement> Communicator::placement() const {
  return group_->placement();
}

absl::StatusOr<Communicator> Communicator::On(Device device) const {
  return Bind(group_, device);
}

absl::StatusOr<Communicator> Communicator::Split(int color, int key) const {
  ASSIGN_OR_RETURN(auto part, group_->Split(color, key));
  return Bind(std::move(part), device_);
}

absl::Status Communicator::AllReduce(const void* send, void* receive,
                                     uint64_t count, DType dtype, ReduceOp op,
                                     Stream stream) {
  return Run({Kind::kAllReduce, send, receive, count, dtype, op}, stream);
}

absl::Status Communicator::AllReduce(void* data, uint64_t count, DType dtype,
                                     Stream stream) {
  return AllReduce(data, data, count, dtype, ReduceOp::kSum, stream);
}

absl::Status Communicator::Reduce(const void* send, void* receive,
                                  uint64_t count, DType dtype, ReduceOp op,
                                  int root, Stream stream) {
  return Run({Kind::kReduce, send, receive, count, dtype, op, root}, stream);
}

absl::Status Communicator::Broadcast(void* data, uint64_t count, DType dtype,
                                     int root, Stream stream) {
  return Run({Kind::kBroadcast, data, data, count, dtype, {}, root}, stream);
}

absl::Status Communicator::AllGather(const void* send, void* receive,
                                     uint64_t count, DType dtype,
                                     Stream stream) {
  return Run({Kind::kAllGather, send, receive, count, dtype}, stream);
}

absl::Status Communicator::ReduceScatter(const void* send, void* receive,
                                         uint64_t count, DType dtype,
                                         ReduceOp op, Stream stream) {
  return Run({Kind::kReduceScatter, send, receive, count, dtype, op}, stream);
}

absl::Status Communicator::AllToAll(const void* send, void* receive,
                                    uint64_t count, DType dtype,
                                    Stream stream) {
  return Run({Kind::kAllToAll, send, receive, count, dtype}, stream);
}

absl::Status Communicator::Send(const void* data, uint64_t count, DType dtype,
                                int to, Stream stream) {
  RETURN_IF_ERROR(CheckRank(to, size()));
  return Run({Kind::kSendReceive, data, nullptr, count, dtype, {}, 0, to, -1},
             stream);
}

absl::Status Communicator::Receive(void* data, uint64_t count, DType dtype,
                                   int from, Stream stream) {
  RETURN_IF_ERROR(CheckRank(from, size()));
  return Run({Kind::kSendReceive, nullptr, data, count, dtype, {}, 0, -1, from},
             stream);
}

absl::Status Communicator::SendReceive(const void* send, int to, void* receive,
                                       int from, uint64_t count, DType dtype,
                                       Stream stream) {
  RETURN_IF_ERROR(CheckRank(to, size()));
  RETURN_IF_ERROR(CheckRank(from, size()));
  return Run({Kind::kSendReceive, send, receive, count, dtype, {}, 0, to, from},
             stream);
}

absl::StatusOr<std::vector<std::string>> Communicator::AllGatherBytes(
    std::string_view bytes) const {
  RETURN_IF_ERROR(status());
  return collectives_->AllGatherBytes(bytes);
}

absl::Status Communicator::Barrier(Stream stream) {
  RETURN_IF_ERROR(Synchronize(stream));
  return group_->host().Run({Kind::kBarrier}, nullptr);
}

absl::Status Communicator::Synchronize(Stream stream) {
  RETURN_IF_ERROR(status());
  return collectives_->Synchronize(stream);
}

absl::Status Communicator::Run(Collective call, Stream stream) {
  RETURN_IF_ERROR(CheckTypes(call));
  RETURN_IF_ERROR(CheckRank(call.root, size()));
  if ((call.to == rank()) != (call.from == rank())) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d would wait for itself; name another rank", rank()));
  }
  RETURN_IF_ERROR(CheckBuffers(call, rank(), size()));
  RETURN_IF_ERROR(status());
  if (call.count == 0) return absl::OkStatus();
  if (!Reduces(call.kind)) {
    call.count *= DTypeSize(std::exchange(call.dtype, DType::kUInt8));
  }
  return collectives_->Run(call, stream);
}

}  // namespace gpumemd
