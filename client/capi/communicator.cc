#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "client/capi/boundary.h"

using gpumemd::Collective;
using gpumemd::Communicator;
using gpumemd::CommunicatorOptions;
using gpumemd::Device;
using gpumemd::capi::AsStream;
using gpumemd::capi::Guard;

namespace {

// Runs a callback that leaves text: its answer, or why it failed.
absl::StatusOr<std::string> Ask(absl::FunctionRef<int(char*)> callback) {
  std::array<char, GPUMEMD_TEXT_BYTES + 1> text = {};
  const int code = callback(text.data());
  if (code == 0) return text.data();
  return absl::Status(static_cast<absl::StatusCode>(code), text.data());
}

class CallbackGroup final : public gpumemd::ExternalGroup {
 public:
  explicit CallbackGroup(const gpumemd_external_group& group)
      : group_(group), name_(group.name != nullptr ? group.name : "external") {}
  ~CallbackGroup() override {
    if (group_.release != nullptr) group_.release(group_.context);
  }

  int rank() const override { return group_.rank; }
  int size() const override { return group_.size; }
  std::string Name() const override { return name_; }

  absl::Status Run(const Collective& call, Device device,
                   gpumemd::Stream stream) override {
    REQUIRE(group_.run);
    const gpumemd_collective converted = {static_cast<int32_t>(call.kind),
                                          static_cast<int32_t>(call.dtype),
                                          call.send,
                                          call.receive,
                                          call.count,
                                          static_cast<int32_t>(call.op),
                                          call.root,
                                          call.to,
                                          call.from,
                                          stream};
    const auto run = [&](char* error) {
      return group_.run(group_.context, &converted, device.ordinal(), error);
    };
    return Ask(run).status();
  }

  absl::StatusOr<std::unique_ptr<ExternalGroup>> Split(
      std::span<const int32_t> colors) override {
    REQUIRE(group_.split);
    gpumemd_external_group part = {};
    const auto split = [&](char* error) {
      return group_.split(group_.context, colors.data(), &part, error);
    };
    RETURN_IF_ERROR(Ask(split).status());
    if (part.size == 0) return std::unique_ptr<ExternalGroup>();
    return {std::make_unique<CallbackGroup>(part)};
  }

  void* NcclComm(Device device) override {
    if (group_.nccl_gone != nullptr && *group_.nccl_gone != 0) return nullptr;
    if (nccl_comm_ == nullptr && group_.nccl_comm != nullptr) {
      nccl_comm_ = group_.nccl_comm(group_.context, device.ordinal());
    }
    return nccl_comm_;
  }

 private:
  gpumemd_external_group group_;
  std::string name_;
  // Kept, since an allocator that asks for it cannot call back into Python.
  std::atomic<void*> nccl_comm_ = nullptr;
};

absl::StatusOr<CommunicatorOptions> ToOptions(
    const gpumemd_communicator_options& given) {
  CommunicatorOptions options = {given.rank, given.size};
  if (given.size == 0) {
    ASSIGN_OR_RETURN(options, Communicator::OptionsFromLauncher());
  }
  if (given.rendezvous_directory != nullptr ||
      given.rendezvous_address != nullptr || given.rendezvous_daemon != 0 ||
      given.rendezvous_board != nullptr) {
    options.rendezvous_directory.clear();
    options.rendezvous_address.clear();
  }
  const auto take = [](std::string& option, const char* text) {
    if (text != nullptr) option = text;
  };
  take(options.rendezvous_directory, given.rendezvous_directory);
  take(options.rendezvous_address, given.rendezvous_address);
  take(options.address, given.address);
  if (given.name != nullptr) {
    options.name =
        given.size == 0 ? options.name + "/" + given.name : given.name;
  }
  options.rendezvous_daemon = given.rendezvous_daemon != 0;
  if (given.rendezvous_board != nullptr) {
    const auto ask = [given](const char* line) {
      return Ask([&](char* text) {
        return given.rendezvous_board(line, text, given.board_context);
      });
    };
    options.rendezvous_board = {
        [ask](const std::string& line) { return ask(line.c_str()).status(); },
        [ask] { return ask(nullptr); }};
  }
  options.on_wait =
      gpumemd::capi::ToWaitCallback(given.on_wait, given.wait_context);
  if (given.timeout_seconds != 0) {
    ASSIGN_OR_RETURN(
        options.timeout,
        gpumemd::capi::ToDuration("the timeout", given.timeout_seconds));
  }
  return options;
}

absl::Status Deliver(absl::StatusOr<Communicator> made,
                     gpumemd_communicator** handle) {
  RETURN_IF_ERROR(made.status());
  *handle = new gpumemd_communicator{*std::move(made)};
  return absl::OkStatus();
}

absl::Status Perform(Communicator& group, const gpumemd_collective& call) {
  const auto& [kind, code, send, receive, count, how, root, to, from, on] =
      call;
  const auto dtype = static_cast<gpumemd::DType>(code);
  const auto op = static_cast<gpumemd::ReduceOp>(how);
  const gpumemd::Stream stream = AsStream(on);
  switch (kind) {
    case GPUMEMD_ALL_REDUCE:
      return group.AllReduce(send, receive, count, dtype, op, stream);
    case GPUMEMD_REDUCE:
      return group.Reduce(send, receive, count, dtype, op, root, stream);
    case GPUMEMD_BROADCAST:
      return group.Broadcast(receive, count, dtype, root, stream);
    case GPUMEMD_ALL_GATHER:
      return group.AllGather(send, receive, count, dtype, stream);
    case GPUMEMD_REDUCE_SCATTER:
      return group.ReduceScatter(send, receive, count, dtype, op, stream);
    case GPUMEMD_ALL_TO_ALL:
      return group.AllToAll(send, receive, count, dtype, stream);
    case GPUMEMD_SEND_RECEIVE:
      if (from == -1) return group.Send(send, count, dtype, to, stream);
      if (to == -1) return group.Receive(receive, count, dtype, from, stream);
      return group.SendReceive(send, to, receive, from, count, dtype, stream);
    case GPUMEMD_BARRIER:
      return group.Barrier(stream);
    default:
      return absl::InvalidArgumentError("the collective's kind is unknown");
  }
}

}  // namespace

int gpumemd_communicator_create(const char* device,
                                const gpumemd_communicator_options* options,
                                gpumemd_communicator** communicator) {
  return Guard([&]() -> absl::Status {
    REQUIRE(device);
    REQUIRE(options);
    REQUIRE(communicator);
    ASSIGN_OR_RETURN(const Device parsed, Device::Parse(device));
    ASSIGN_OR_RETURN(const CommunicatorOptions converted, ToOptions(*options));
    return Deliver(Communicator::Create(parsed, converted), communicator);
  });
}

int gpumemd_communicator_wrap(const char* device,
                              const gpumemd_external_group* group,
                              gpumemd_communicator** communicator) {
  return Guard([&]() -> absl::Status {
    auto external =
        group != nullptr ? std::make_unique<CallbackGroup>(*group) : nullptr;
    REQUIRE(device);
    REQUIRE(communicator);
    ASSIGN_OR_RETURN(const Device parsed, Device::Parse(device));
    return Deliver(group != nullptr
                       ? Communicator::Wrap(parsed, std::move(external))
                       : Communicator::Alone(parsed),
                   communicator);
  });
}

int gpumemd_communicator_on(gpumemd_communicator* communicator,
                            const char* device, gpumemd_communicator** bound) {
  return Guard([&]() -> absl::Status {
    REQUIRE(communicator);
    REQUIRE(device);
    REQUIRE(bound);
    ASSIGN_OR_RETURN(const Device parsed, Device::Parse(device));
    return Deliver(communicator->communicator.On(parsed), bound);
  });
}

int gpumemd_communicator_split(gpumemd_communicator* communicator,
                               int32_t color, int32_t key,
                               gpumemd_communicator** part) {
  return Guard([&] {
    REQUIRE(communicator);
    REQUIRE(part);
    return Deliver(communicator->communicator.Split(color, key), part);
  });
}

int gpumemd_communicator_close(gpumemd_communicator* communicator) {
  return Guard([&] {
    REQUIRE(communicator);
    communicator->communicator.Close();
    return absl::OkStatus();
  });
}

int gpumemd_communicator_abort(gpumemd_communicator* communicator) {
  return Guard([&] {
    REQUIRE(communicator);
    communicator->communicator.Abort();
    return absl::OkStatus();
  });
}

int gpumemd_communicator_describe(gpumemd_communicator* communicator,
                                  gpumemd_communicator_info* info) {
  return Guard([&] {
    REQUIRE(communicator);
    REQUIRE(info);
    const Communicator& group = communicator->communicator;
    *info = {group.rank(), group.size()};
    group.backend().copy(info->backend, sizeof(info->backend) - 1);
    return absl::OkStatus();
  });
}

int gpumemd_communicator_placement(gpumemd_communicator* communicator,
                                   gpumemd_placement* placement) {
  return Guard([&]() -> absl::Status {
    REQUIRE(communicator);
    REQUIRE(placement);
    ASSIGN_OR_RETURN(const auto found, communicator->communicator.placement());
    *placement = {found.intra_rank, found.intra_size, found.inter_rank,
                  found.inter_size};
    return absl::OkStatus();
  });
}

int gpumemd_communicator_status(gpumemd_communicator* communicator) {
  return Guard([&] {
    REQUIRE(communicator);
    return communicator->communicator.status();
  });
}

int gpumemd_communicator_run(gpumemd_communicator* communicator,
                             const gpumemd_collective* call) {
  return Guard([&] {
    REQUIRE(communicator);
    REQUIRE(call);
    return Perform(communicator->communicator, *call);
  });
}

void gpumemd_communicator_release(gpumemd_communicator* communicator) {
  delete communicator;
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
