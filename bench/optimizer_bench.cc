// optimizer_bench adamw|muon DEVICE: times steps in a row from C++, and prints
// the milliseconds of one. Standard input lists the parameters, one a line: the
// rows, then the columns. AdamW is compact, on bfloat16; Muon is on float32.

#include <algorithm>
#include <exception>
#include <iostream>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "client/worker/backend/backend.h"
#include "gpumemd/fused_optimizer.h"
#include "kernels/float_type.h"
#include "platform/status_macros.h"

namespace gpumemd {
namespace {

class Model {
 public:
  Model(Backend& backend, bool muon) : backend_(backend), muon_(muon) {
    // A GPU runs faster on zeros, so the values are random.
    std::mt19937 random(0);
    std::normal_distribution<float> normal(0, 0.01F);
    for (int i = 0; i < 4'000'037; ++i) {
      const float value = normal(random);
      const uint16_t narrow = kernels::BFloat16::Narrow(value);
      noise_ += muon ? BytesOf(value) : BytesOf(narrow);
    }
  }

  absl::StatusOr<Parameter> Make(uint32_t rows, uint32_t columns) {
    Parameter made = {.dtype = muon_ ? DType::kFloat32 : DType::kBFloat16,
                      .size = uint64_t{rows} * columns};
    const uint64_t bytes = made.size * DTypeSize(made.dtype);
    ASSIGN_OR_RETURN(made.weight, Noise(bytes));
    ASSIGN_OR_RETURN(made.gradient, Noise(bytes));
    ASSIGN_OR_RETURN(void* count, Zeros(sizeof(int64_t)));
    made.step_count = static_cast<int64_t*>(count);
    if (muon_) {
      made.matrix = {rows, columns};
      ASSIGN_OR_RETURN(made.first_moment.data, Zeros(bytes));
      return made;
    }
    made.master_kind = MasterKind::kRemainder;
    made.master.dtype = DType::kInt8;
    ASSIGN_OR_RETURN(made.master.data, Zeros(made.size));
    ASSIGN_OR_RETURN(made.first_moment, Compact(made.size, DType::kInt8));
    ASSIGN_OR_RETURN(made.second_moment, Compact(made.size, DType::kUInt8));
    return made;
  }

 private:
  absl::StatusOr<void*> Zeros(uint64_t bytes) {
    ASSIGN_OR_RETURN(memory_.emplace_back(), backend_.Allocate(bytes));
    RETURN_IF_ERROR(backend_.Zero(memory_.back().get(), bytes, nullptr));
    return memory_.back().get();
  }

  absl::StatusOr<void*> Noise(uint64_t bytes) {
    ASSIGN_OR_RETURN(void* data, Zeros(bytes));
    for (uint64_t at = 0; at < bytes; at += noise_.size()) {
      RETURN_IF_ERROR(backend_.Write(
          static_cast<char*>(data) + at,
          std::string_view(noise_).substr(0, bytes - at), nullptr));
    }
    return data;
  }

  absl::StatusOr<StateArray> Compact(uint64_t size, DType dtype) {
    ASSIGN_OR_RETURN(void* codes, Zeros(size));
    ASSIGN_OR_RETURN(
        void* scales,
        Zeros((size / StateArray::kCompactGroup + 1) * sizeof(float)));
    return StateArray{codes, dtype, static_cast<float*>(scales)};
  }

  Backend& backend_;
  bool muon_;
  std::string noise_;
  std::vector<Scratch> memory_;
};

absl::Status Time(bool muon, const char* device_name) {
  ASSIGN_OR_RETURN(const Device device, Device::Parse(device_name));
  ASSIGN_OR_RETURN(const auto backend, Backend::Create(device));
  Model model(*backend, muon);
  std::vector<Parameter> parameters;
  for (uint32_t rows = 0, columns = 0; std::cin >> rows >> columns;) {
    ASSIGN_OR_RETURN(parameters.emplace_back(), model.Make(rows, columns));
  }
  ASSIGN_OR_RETURN(FusedOptimizer optimizer,
                   FusedOptimizer::Create(
                       device, muon ? Rule::kMuon : Rule::kAdam, parameters));
  const GroupOptions group = {.weight_decay = 0.01, .nesterov = true};
  const int calls = device.is_host() ? 1 : (muon ? 3 : 20);
  // The median of five rounds, after one that warms up.
  std::vector<double> times;
  for (int round = 0; round < 6; ++round) {
    const absl::Time start = absl::Now();
    for (int call = 0; call < calls; ++call) {
      RETURN_IF_ERROR(optimizer.Step({.groups = {&group, 1}}));
    }
    RETURN_IF_ERROR(backend->Synchronize(nullptr));
    if (round > 0)
      times.push_back(absl::ToDoubleMilliseconds(absl::Now() - start) / calls);
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) try {
  const std::string_view rule = argc == 3 ? argv[1] : "";
  const absl::Status status =
      rule == "adamw" || rule == "muon"
          ? gpumemd::Time(rule == "muon", argv[2])
          : absl::InvalidArgumentError(
                "usage: optimizer_bench adamw|muon DEVICE");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
