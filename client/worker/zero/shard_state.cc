#include "client/worker/zero/shard_state.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "client/worker/optimizer/step_tables.h"
#include "client/worker/zero/slices.h"
#include "kernels/column.h"
#include "kernels/cpu/columns.h"
#include "platform/status_macros.h"

namespace gpumemd::zero {
namespace {

using kernels::WithFormat;

// Where a part of a fragment's record lies on the device.
struct Piece {
  void* home;
  uint64_t offset;
  uint64_t bytes;
};

// A fragment's state as one block: its arrays, then the step count. The layout
// follows from the fragment's size, so any rank can read any record.
class Record {
 public:
  // In the order of ShardedArray.
  enum Column { kFirstMoment, kSecondMoment, kMaster, kColumns };

  Record(const Rank& rank, const Fragment& fragment) {
    const ParameterLayout& of = rank.layout.parameters[fragment.parameter];
    columns_ = of.master.has_value() ? kColumns : kMaster;
    for (int i = 0; i < columns_; ++i) {
      forms_[i] =
          FormOf(of, rank.options, static_cast<ShardedArray>(i), fragment.size);
      data_[i] = Append(fragment.size * DTypeSize(forms_[i].dtype), &bytes_);
      if (forms_[i].scale_count == 0) continue;
      scales_[i] = Append(forms_[i].scale_count * sizeof(float), &bytes_);
    }
    step_count_ = Append(sizeof(int64_t), &bytes_);
  }

  uint64_t bytes() const { return bytes_; }
  StateArray Array(Column i, char* record) const {
    if (i >= columns_ || record == nullptr) return {};
    return {record + data_[i], forms_[i].dtype,
            forms_[i].scale_count > 0
                ? reinterpret_cast<float*>(record + scales_[i])
                : nullptr};
  }
  int64_t* StepCount(char* record) const {
    if (record == nullptr) return nullptr;
    return reinterpret_cast<int64_t*>(record + step_count_);
  }

  // Where each of the record's arrays lies in `entry`.
  std::vector<Piece> Pieces(const Parameter& entry) const {
    const StateArray homes[kColumns] = {entry.first_moment, entry.second_moment,
                                        entry.master};
    std::vector<Piece> pieces = {
        {entry.step_count, step_count_, sizeof(int64_t)}};
    for (int i = 0; i < columns_; ++i) {
      pieces.push_back(
          {homes[i].data, data_[i], entry.size * DTypeSize(forms_[i].dtype)});
      if (forms_[i].scale_count == 0) continue;
      pieces.push_back(
          {homes[i].scales, scales_[i], forms_[i].scale_count * sizeof(float)});
    }
    return pieces;
  }

 private:
  int columns_;
  ArrayForm forms_[kColumns] = {};
  uint64_t data_[kColumns] = {};
  uint64_t scales_[kColumns] = {};
  uint64_t step_count_;
  uint64_t bytes_ = 0;
};

// The weights and remainders of a range, as the kernels read and write them.
kernels::TensorEntry HalvesOf(uint16_t* weights, const StateArray& master) {
  return {
      .weight = {weights},
      .master = {.data = master.data, .compact = master.dtype == DType::kInt8},
      .master_kind = kernels::Master::kRemainder};
}

// Calls body(extent) for each tile of `size` elements.
template <typename Body>
void ForEachTile(uint64_t size, Body body) {
  for (uint64_t start = 0; start < size; start += kernels::kTileElements) {
    body(kernels::cpu::Extent{
        start, static_cast<uint32_t>(
                   std::min<uint64_t>(kernels::kTileElements, size - start))});
  }
}

// Turns `values` from the weights into what the next step would start from.
absl::Status DecodeMaster(const ParameterLayout& of, const StateArray& master,
                          uint64_t size, float* values) {
  if (of.master == MasterKind::kLeading) return master.Decode(size, values);
  if (of.master == MasterKind::kRemainder) {
    std::vector<uint16_t> weights(size);
    std::transform(values, values + size, weights.begin(),
                   kernels::BFloat16::Narrow);
    ForEachTile(size, [&](kernels::cpu::Extent extent) {
      kernels::cpu::LoadWeights(HalvesOf(weights.data(), master), extent,
                                values + extent.start);
    });
  } else if (of.master == MasterKind::kFollowing) {
    const auto* stored = static_cast<const float*>(master.data);
    WithFormat(*FloatTypeOf(of.parameter.dtype), [&]<typename Format>(Format) {
      for (uint64_t i = 0; i < size; ++i) {
        values[i] = kernels::FollowWeight<Format>(stored[i], values[i]);
      }
    });
  }
  return absl::OkStatus();
}

// Stores the remainders of `values` in `master`, and returns their weights.
std::vector<uint16_t> SplitMaster(const float* values, uint64_t size,
                                  const StateArray& master) {
  std::vector<uint16_t> weights(size);
  ForEachTile(size, [&](kernels::cpu::Extent extent) {
    kernels::cpu::StoreWeights(HalvesOf(weights.data(), master), extent,
                               values + extent.start);
  });
  return weights;
}

}  // namespace

ShardState::ShardState(Rank& rank) : rank_(rank) {
  for (const ParameterLayout& parameter : rank.layout.parameters) {
    first_held_.push_back(fragments_.size());
    for (const Fragment& fragment : parameter.fragments) {
      if (!rank.Holds(fragment)) continue;
      fragments_.push_back(fragment);
      record_offsets_.push_back(
          Append(Record(rank, fragment).bytes(), &state_bytes_));
      mask_offsets_.push_back(Append((fragment.size + 7) / 8, &mask_bytes_));
    }
  }
  first_held_.push_back(fragments_.size());
}

absl::Status ShardState::Start(char* state, char* masks, Stream stream) {
  masks_ = masks;
  if (const auto& slices = rank_.options.slices; slices.has_value()) {
    return Move(*slices, rank_.places, stream);
  }
  RETURN_IF_ERROR(Use(Entries(rank_.places, state), stream));
  // The other kinds take a master of zeros to mean the weight.
  for (size_t i = 0; i < rank_.layout.parameters.size(); ++i) {
    if (rank_.layout.parameters[i].master == MasterKind::kLeading) {
      RETURN_IF_ERROR(Write(i, {}, stream));
    }
  }
  return absl::OkStatus();
}

uint8_t* ShardState::OwnMask(size_t index) const {
  return reinterpret_cast<uint8_t*>(masks_ + mask_offsets_[index]);
}

std::vector<Parameter> ShardState::Entries(Places places, char* state) const {
  std::vector<Parameter> entries;
  for (size_t i = 0; i < fragments_.size(); ++i) {
    const Fragment& fragment = fragments_[i];
    const ParameterLayout& of = rank_.layout.parameters[fragment.parameter];
    const Record record(rank_, fragment);
    char* at = state != nullptr ? state + record_offsets_[i] : nullptr;
    entries.push_back(
        {.dtype = of.parameter.dtype,
         .gradient_dtype = ReducedType(rank_.layout, rank_.options, fragment),
         .size = fragment.size,
         .weight = Element(places[fragment.parameter].weight,
                           of.parameter.dtype, fragment.start),
         .master = record.Array(Record::kMaster, at),
         .master_kind = of.master.value_or(MasterKind::kFollowing),
         .first_moment = record.Array(Record::kFirstMoment, at),
         .second_moment = record.Array(Record::kSecondMoment, at),
         .step_count = record.StepCount(at),
         .mask = OwnMask(i),
         .group = of.parameter.group,
         .key = (uint64_t{fragment.parameter} << 40) + fragment.start});
  }
  return entries;
}

absl::Status ShardState::Use(std::span<const Parameter> entries,
                             Stream stream) {
  ASSIGN_OR_RETURN(adam_, FusedOptimizer::Create(rank_.shards.device(),
                                                 Rule::kAdam, entries, stream));
  return absl::OkStatus();
}

std::vector<ShardedSlice> ShardState::Slices() const {
  return LocateSlices(
      PlanSlices(rank_.layout, rank_.options, rank_.shards.rank()),
      adam_->parameters());
}

absl::Status ShardState::Move(std::span<const ShardedSlice> slices,
                              Places places, Stream stream) {
  std::vector<Parameter> entries = Entries(places, nullptr);
  RETURN_IF_ERROR(PointAtSlices(
      PlanSlices(rank_.layout, rank_.options, rank_.shards.rank()), slices,
      entries));
  return Use(entries, stream);
}

absl::Status ShardState::SetMasks(
    std::span<const DistributedFusedAdam::Mask> masks, Stream stream) {
  for (const auto& [parameter, bits] : masks) {
    for (size_t i = first_held_[parameter]; i < first_held_[parameter + 1];
         ++i) {
      RETURN_IF_ERROR(adam_->SetMask(
          i, bits != nullptr ? bits + fragments_[i].start / 8 : nullptr,
          stream));
    }
  }
  // A lifted mask is no longer a slice, so its owner may reuse its memory.
  std::vector<Parameter> entries(adam_->parameters().begin(),
                                 adam_->parameters().end());
  bool moved = false;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].masked || entries[i].mask == OwnMask(i)) continue;
    entries[i].mask = OwnMask(i);
    moved = true;
  }
  return moved ? Use(entries, stream) : absl::OkStatus();
}

absl::Status ShardState::Store(size_t index, std::string_view record,
                               Stream stream) {
  for (const auto& [home, offset, bytes] :
       Record(rank_, fragments_[index]).Pieces(adam_->parameters()[index])) {
    RETURN_IF_ERROR(
        rank_.backend->Write(home, record.substr(offset, bytes), stream));
  }
  return absl::OkStatus();
}

absl::Status ShardState::ReadWeights(const Fragment& fragment, float* values,
                                     Stream stream) {
  const DType dtype = rank_.layout.buckets[fragment.bucket].types.weight;
  std::string stored(fragment.size * DTypeSize(dtype), 0);
  RETURN_IF_ERROR(rank_.backend->Read(stored.data(), rank_.Weight(fragment),
                                      stored.size(), stream));
  return StateArray{stored.data(), dtype}.Decode(fragment.size, values);
}

absl::Status ShardState::FollowWeights(size_t parameter, Stream stream) {
  const ParameterLayout& of = rank_.layout.parameters[parameter];
  if (of.master != MasterKind::kLeading) return absl::OkStatus();
  for (size_t held = first_held_[parameter]; held < first_held_[parameter + 1];
       ++held) {
    const Fragment& fragment = fragments_[held];
    const Record record(rank_, fragment);
    std::string copy(record.bytes(), 0);
    for (const auto& [home, offset, bytes] :
         record.Pieces(adam_->parameters()[held])) {
      RETURN_IF_ERROR(
          rank_.backend->Read(copy.data() + offset, home, bytes, stream));
    }
    const StateArray master = record.Array(Record::kMaster, copy.data());
    std::vector<float> weights(fragment.size), values(fragment.size);
    RETURN_IF_ERROR(ReadWeights(fragment, weights.data(), stream));
    RETURN_IF_ERROR(master.Decode(fragment.size, values.data()));
    for (uint64_t i = 0; i < fragment.size; ++i) {
      const float rounding =
          std::ldexp(std::abs(values[i]), 1 - of.weight_bits);
      if (!(std::abs(weights[i] - values[i]) <= rounding)) {
        values[i] = weights[i];
      }
    }
    RETURN_IF_ERROR(master.Encode(fragment.size, values.data()));
    RETURN_IF_ERROR(Store(held, copy, stream));
  }
  return absl::OkStatus();
}

absl::Status ShardState::Read(size_t parameter, UnshardedState& state,
                              Stream stream) {
  const ParameterLayout& of = rank_.layout.parameters[parameter];
  state.step_count = 0;
  size_t held = first_held_[parameter];
  std::string copy;
  for (const Fragment& fragment : of.fragments) {
    const Record record(rank_, fragment);
    if (received_bytes_ < record.bytes()) {
      ASSIGN_OR_RETURN(received_, rank_.backend->Allocate(record.bytes()));
      received_bytes_ = record.bytes();
    }
    char* source = received_.get();
    if (rank_.Holds(fragment)) {
      for (const auto& [home, offset, bytes] :
           record.Pieces(adam_->parameters()[held++])) {
        RETURN_IF_ERROR(
            rank_.backend->Copy(source + offset, home, bytes, stream));
      }
    }
    RETURN_IF_ERROR(rank_.shards.Broadcast(
        source, record.bytes(), DType::kUInt8, fragment.rank, stream));
    RETURN_IF_ERROR(rank_.shards.Synchronize(stream));
    copy.resize(record.bytes());
    RETURN_IF_ERROR(
        rank_.backend->Read(copy.data(), source, copy.size(), stream));

    state.step_count = *record.StepCount(copy.data());
    const auto decode = [&](Record::Column column, float* values) {
      if (values == nullptr) return absl::OkStatus();
      return record.Array(column, copy.data())
          .Decode(fragment.size, values + fragment.start);
    };
    RETURN_IF_ERROR(decode(Record::kFirstMoment, state.first_moment));
    RETURN_IF_ERROR(decode(Record::kSecondMoment, state.second_moment));
    if (state.master == nullptr) continue;
    float* master = state.master + fragment.start;
    RETURN_IF_ERROR(ReadWeights(fragment, master, stream));
    RETURN_IF_ERROR(DecodeMaster(of, record.Array(Record::kMaster, copy.data()),
                                 fragment.size, master));
  }
  return absl::OkStatus();
}

absl::Status ShardState::Write(size_t parameter, const UnshardedState& state,
                               Stream stream) {
  const ParameterLayout& of = rank_.layout.parameters[parameter];
  if (of.master == MasterKind::kRemainder && state.master != nullptr) {
    std::vector<uint16_t> unused(of.parameter.size);
    const std::vector<uint16_t> high = SplitMaster(
        state.master, unused.size(), {unused.data(), of.master_dtype});
    RETURN_IF_ERROR(rank_.backend->Write(rank_.places[parameter].weight,
                                         AsBytes<uint16_t>(high), stream));
  }
  for (size_t held = first_held_[parameter]; held < first_held_[parameter + 1];
       ++held) {
    const Fragment& fragment = fragments_[held];
    const Record record(rank_, fragment);
    std::string copy(record.bytes(), 0);
    *record.StepCount(copy.data()) = state.step_count;
    const auto encode = [&](Record::Column column, const float* values) {
      if (values == nullptr) return absl::OkStatus();
      return record.Array(column, copy.data())
          .Encode(fragment.size, values + fragment.start);
    };
    RETURN_IF_ERROR(encode(Record::kFirstMoment, state.first_moment));
    RETURN_IF_ERROR(encode(Record::kSecondMoment, state.second_moment));
    const StateArray master = record.Array(Record::kMaster, copy.data());
    if (of.master == MasterKind::kRemainder && state.master != nullptr) {
      SplitMaster(state.master + fragment.start, fragment.size, master);
    } else if (of.master.has_value() && state.master != nullptr) {
      RETURN_IF_ERROR(encode(Record::kMaster, state.master));
    } else if (of.master == MasterKind::kLeading) {
      std::vector<float> weights(fragment.size);
      RETURN_IF_ERROR(ReadWeights(fragment, weights.data(), stream));
      RETURN_IF_ERROR(master.Encode(fragment.size, weights.data()));
    }
    RETURN_IF_ERROR(Store(held, copy, stream));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::zero
