#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/worker/checkpoint/job_names.h"
#include "client/worker/checkpoint/parallel.h"
#include "client/worker/checkpoint/plan.h"
#include "client/worker/checkpoint/transfer.h"
#include "client/worker/resume/job_reader.h"
#include "gpumemd/snapshot.h"
#include "kernels/float_type.h"
#include "platform/errors.h"
#include "platform/status_macros.h"
#include "platform/text.h"

namespace gpumemd::snapshot {
namespace {

using Wanted = std::map<std::string, const Destination*>;

// Floats that the job has in another dtype than their destination.
struct Conversion {
  char* to;
  DType to_dtype;
  const char* from;
  DType from_dtype;
  uint64_t count;  // The results fit a lane's block.
};

struct Plan {
  std::vector<checkpoint::Move> moves;
  std::vector<Conversion> conversions;
};

struct Float64 {
  using Storage = double;
  static float Widen(double value) { return static_cast<float>(value); }
  static double Narrow(float value) { return value; }
  // Cuts the value short, and sets the last bit if that lost any. Rounding the
  // result to 16 bits then gives what one rounding of the value would.
  static float RoundToOdd(double value) {
    const float nearest = Widen(value);
    if (nearest == value || std::isnan(value)) return nearest;
    const uint32_t excess = std::abs(nearest) > std::abs(value) ? 1 : 0;
    return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - excess) |
                                1);
  }
};

// Calls `body` with the format of `dtype`. False if it is none that converts.
template <typename Body>
bool WithFormatOf(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(kernels::Float32{});
  } else if (dtype == DType::kFloat16) {
    body(kernels::Float16{});
  } else if (dtype == DType::kBFloat16) {
    body(kernels::BFloat16{});
  } else if (dtype == DType::kFloat64) {
    body(Float64{});
  } else {
    return false;
  }
  return true;
}

bool Converts(DType dtype) {
  return WithFormatOf(dtype, [](auto) {});
}

template <typename To, typename From>
void ConvertRange(char* to, const char* from, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    typename From::Storage value = 0;
    std::memcpy(&value, from + i * sizeof(value), sizeof(value));
    typename To::Storage result = 0;
    if constexpr (std::is_same_v<From, Float64> && sizeof(result) == 2) {
      result = To::Narrow(Float64::RoundToOdd(value));
    } else {
      result = To::Narrow(From::Widen(value));
    }
    std::memcpy(to + i * sizeof(result), &result, sizeof(result));
  }
}

absl::Status Convert(std::span<const Conversion> conversions, Device device) {
  if (conversions.empty()) return absl::OkStatus();
  Lanes lanes(device, std::min(MaxThreads(), conversions.size()));
  return lanes.Run(
      conversions.size(), 0, nullptr,
      [&](Lane& lane, uint64_t item) -> absl::StatusOr<uint64_t> {
        const Conversion& each = conversions[item];
        WithFormatOf(each.to_dtype, [&]<typename To>(To) {
          WithFormatOf(each.from_dtype, [&]<typename From>(From) {
            ConvertRange<To, From>(lane.block, each.from, each.count);
          });
        });
        RETURN_IF_ERROR(lane.copier->Copy(
            each.to, lane.block, each.count * DTypeSize(each.to_dtype)));
        RETURN_IF_ERROR(lane.copier->Wait());
        return 0;
      });
}

// The state dict of a compiled or checkpointed module has its wrapper's names,
// and so has a job of format 1.
std::string WithoutWrappers(std::string_view name) {
  return absl::StrReplaceAll(
      std::string(name),
      {{"_orig_mod.", ""}, {"_checkpoint_wrapped_module.", ""}});
}

std::string Form(const TensorSpec& spec) {
  return Describe(StoredAs(spec).second) + " as " + Quote(StoredAs(spec).first);
}

bool IsValid(const TensorSpec& spec) {
  const auto negative = [](int64_t number) { return number < 0; };
  return (spec.strides.empty() || spec.strides.size() == spec.shape.size()) &&
         std::ranges::none_of(spec.shape, negative) &&
         std::ranges::none_of(spec.strides, negative);
}

absl::StatusOr<Wanted> ByName(std::span<const Destination> destinations) {
  Wanted wanted;
  for (const Destination& destination : destinations) {
    const TensorSpec& spec = destination.spec;
    if (IsValid(spec) && StoredAs(spec).second.bytes == 0) continue;
    if (!IsValid(spec) || destination.data == nullptr ||
        !wanted.emplace(WithoutWrappers(spec.name), &destination).second) {
      return absl::InvalidArgumentError(
          Quote(spec.name) +
          " needs one destination, with memory and a valid shape");
    }
  }
  return wanted;
}

bool IsWanted(const Wanted& wanted, const StateTensor& tensor) {
  return tensor.role != StateRole::kOptimizerState && !tensor.per_rank &&
         !tensor.bits && tensor.scales.empty() &&
         wanted.contains(WithoutWrappers(WholeOf(tensor).name));
}

bool Fits(const TensorSpec& whole, TensorSpec destination) {
  destination.name = whole.name;
  if (Converts(whole.dtype) && Converts(destination.dtype)) {
    destination.dtype = whole.dtype;
  }
  return StoredAs(destination) == StoredAs(whole);
}

void AddPiece(const Piece& piece, DType dtype, const Destination& destination,
              Plan& plan) {
  const uint64_t from_size = DTypeSize(dtype);
  const uint64_t to_size = DTypeSize(destination.spec.dtype);
  char* to =
      static_cast<char*>(destination.data) + piece.offset / from_size * to_size;
  const char* from = piece.data + piece.skipped;
  if (dtype == destination.spec.dtype) {
    plan.moves.push_back({to, from, piece.bytes});
    return;
  }
  const uint64_t count = piece.bytes / from_size;
  const uint64_t most = kBlockBytes / to_size;
  for (uint64_t at = 0; at < count; at += most) {
    plan.conversions.push_back({to + at * to_size, destination.spec.dtype,
                                from + at * from_size, dtype,
                                std::min(most, count - at)});
  }
}

// What fills the destinations.
absl::StatusOr<Plan> MakePlan(const resume::JobCopy& copy,
                              const Wanted& wanted) {
  std::vector<std::vector<Piece>> pieces;
  std::map<std::string, DType> dtypes;  // The job's.
  for (const checkpoint::Slot& rank : copy.ranks) {
    std::vector<Piece>& own = pieces.emplace_back();
    const state::Table& table = *rank.commit.table;
    for (auto& [index, piece] : PiecesOf(table, rank.data, 0)) {
      if (!IsWanted(wanted, table.tensors()[index])) continue;
      const TensorSpec whole = WholeOf(table.tensors()[index]);
      piece.name = WithoutWrappers(whole.name);
      const TensorSpec& spec = wanted.at(piece.name)->spec;
      const bool fits = Fits(whole, spec);
      const auto [first, is_first] = dtypes.emplace(piece.name, whole.dtype);
      if (is_first && !fits) {
        return absl::FailedPreconditionError(
            absl::StrCat("it has ", Form(whole), ", not ", Form(spec),
                         "; build the model as the trainer does"));
      }
      // If not, a lower rank has another tensor under that name.
      if (fits && first->second == whole.dtype) own.push_back(std::move(piece));
    }
  }
  ASSIGN_OR_RETURN(const Catalog found, ShareOut(pieces, Prefer::kLowestRank));
  for (const auto& [name, destination] : wanted) {
    if (found.contains(name)) continue;
    return absl::NotFoundError("it has no whole weight or buffer " +
                               Quote(name) +
                               "; see `gpumemctl tensors` for its names");
  }
  Plan plan;
  for (const std::vector<Piece>& own : pieces) {
    for (const Piece& piece : own) {
      AddPiece(piece, dtypes.at(piece.name), *wanted.at(piece.name), plan);
    }
  }
  return plan;
}

absl::StatusOr<uint64_t> Copy(Client& client, std::string_view name,
                              std::span<const Destination> destinations,
                              Device device, const ReadOptions& options,
                              Stream stream) {
  ASSIGN_OR_RETURN(const Wanted wanted, ByName(destinations));
  ASSIGN_OR_RETURN(auto job, resume::JobReader::Open(client, name, options));
  if (!job) {
    return absl::FailedPreconditionError(
        "it is a plain pool, and holds no step of a job; open it to read it");
  }
  ASSIGN_OR_RETURN(const auto copier, Copier::Create(device));
  RETURN_IF_ERROR(copier->Follow(stream));
  RETURN_IF_ERROR(copier->Wait());
  uint64_t step = 0;
  RETURN_IF_ERROR(job->Read(
      {.wanted = [&](const auto& tensor) { return IsWanted(wanted, tensor); },
       .buffered = false},
      [&](const resume::JobCopy& copy) -> absl::Status {
        ASSIGN_OR_RETURN(const Plan plan, MakePlan(copy, wanted));
        RETURN_IF_ERROR(checkpoint::Upload(plan.moves, device));
        RETURN_IF_ERROR(Convert(plan.conversions, device));
        step = copy.origin.step;
        return copy.CheckUnchanged();
      }));
  return step;
}

}  // namespace

absl::StatusOr<uint64_t> CopyWeights(Client& client, std::string_view job,
                                     std::span<const Destination> destinations,
                                     Device device, const ReadOptions& options,
                                     Stream stream) {
  auto step = Copy(client, job, destinations, device, options, stream);
  RETURN_IF_ERROR(
      WithContext(step.status(), "cannot copy the weights of " + Quote(job)));
  return step;
}

}  // namespace gpumemd::snapshot
