// One round of the channel search, in integers, so that every back end and any
// number of threads give the same order.
//
// Each group of four columns puts one up for exchange. If the other three hold
// a >= m >= b in some row, a newcomer x makes that row keep a + max(m, x), and
// 2 max(m, x) = m + x + |m - x|. So twice the gain of an exchange is a
// difference of sums of absolute differences, which CPUs and GPUs both have an
// instruction for. Every pair of groups is scored, with noise for annealing,
// and two groups that are each other's best offer make the exchange.

#ifndef GPUMEMD_KERNELS_SPARSITY_EXCHANGE_H_
#define GPUMEMD_KERNELS_SPARSITY_EXCHANGE_H_

#include <cstdint>

#include "kernels/float_type.h"

namespace gpumemd::kernels::sparsity {

// A column's bytes are padded with zeros to a multiple of this.
inline constexpr uint32_t kColumnAlignment = 32;
// So that a score fits in 31 bits.
inline constexpr uint32_t kMaxPitch = 1 << 21;
inline constexpr uint32_t kMaxTemperature = 1 << 28;

// What a group puts up in one round.
struct Bid {
  uint64_t key;         // Random and odd.
  uint64_t best_offer;  // Score << 32 | the other group; 0 for none.
  uint32_t column;
  int32_t distance;  // Between that column and the median of the others.
};

// Running totals.
struct Tally {
  int64_t gain;
  int64_t losing_exchanges;
};

struct Exchange {
  const uint8_t* columns;  // [4 * groups][pitch]
  uint32_t groups;
  uint32_t pitch;
  uint64_t seed;
  uint32_t* order;  // [4 * groups]
  uint8_t* lots;    // [groups][2][pitch]: the median, then the column.
  Bid* bids;        // [2][groups]: rounds alternate.
  Tally* tally;
  // In sixteenths of a unit of distance: a loss this large halves the odds.
  uint32_t temperature;

  GPUMEMD_PORTABLE Bid* BidsOf(uint64_t round) const {
    return bids + round % 2 * groups;
  }
  GPUMEMD_PORTABLE uint8_t* Lot(uint32_t group) const {
    return lots + uint64_t{group} * 2 * pitch;
  }
  GPUMEMD_PORTABLE const uint8_t* Column(uint32_t column) const {
    return columns + uint64_t{column} * pitch;
  }
};

// The finaliser of SplitMix64.
GPUMEMD_PORTABLE uint64_t Mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
  x = (x ^ x >> 27) * 0x94d049bb133111ebU;
  return x ^ x >> 31;
}

GPUMEMD_PORTABLE uint64_t KeyOf(const Exchange& exchange, uint64_t round,
                                uint32_t group) {
  const uint64_t draw = round * exchange.groups + group + 1;
  return Mix(exchange.seed + draw * 0x9e3779b97f4a7c15U) | 1U;
}

// Which of its four columns a group puts up.
GPUMEMD_PORTABLE uint32_t SlotOf(uint64_t key) { return key >> 1 & 3U; }

// About temperature * -log2(u), for a uniform u that the two keys draw.
GPUMEMD_PORTABLE int32_t Noise(uint32_t temperature, uint64_t key,
                               uint64_t other_key) {
  // A float's bits are a piecewise linear logarithm, and 24 bits are exact.
  const auto uniform = static_cast<int32_t>(key * other_key >> 40) + 1;
  const uint32_t logarithm = BitCast<uint32_t>(0x1p24F) -
                             BitCast<uint32_t>(static_cast<float>(uniform));
  return static_cast<int32_t>(uint64_t{temperature} * logarithm >> 27);
}

GPUMEMD_PORTABLE void RaiseOffer(Bid& bid, uint64_t offer) {
#ifdef __CUDA_ARCH__
  // NOLINTNEXTLINE(google-runtime-int): CUDA's signature.
  atomicMax(reinterpret_cast<unsigned long long*>(&bid.best_offer), offer);
#else
  uint64_t seen = __atomic_load_n(&bid.best_offer, __ATOMIC_RELAXED);
  while (seen < offer &&
         !__atomic_compare_exchange_n(&bid.best_offer, &seen, offer, true,
                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

// `crossed` sums the distances from each group's median to the other's column.
GPUMEMD_PORTABLE void Offer(Bid* bids, uint32_t temperature, uint32_t i,
                            uint32_t j, int32_t crossed) {
  const int32_t score = crossed - bids[i].distance - bids[j].distance +
                        Noise(temperature, bids[i].key, bids[j].key);
  if (score <= 0) return;
  RaiseOffer(bids[i], static_cast<uint64_t>(score) << 32 | j);
  RaiseOffer(bids[j], static_cast<uint64_t>(score) << 32 | i);
}

GPUMEMD_PORTABLE void Count(int64_t& total, int64_t amount) {
#ifdef __CUDA_ARCH__
  // NOLINTNEXTLINE(google-runtime-int): CUDA's signature.
  atomicAdd(reinterpret_cast<unsigned long long*>(&total), amount);
#else
  __atomic_fetch_add(&total, amount, __ATOMIC_RELAXED);
#endif
}

// Gives `group` the column that it won in `round`, if any.
GPUMEMD_PORTABLE void Settle(const Exchange& exchange, uint64_t round,
                             uint32_t group) {
  const Bid* bids = exchange.BidsOf(round);
  const Bid& own = bids[group];
  if (own.best_offer == 0) return;
  const auto partner = static_cast<uint32_t>(own.best_offer);
  const Bid& other = bids[partner];
  if (static_cast<uint32_t>(other.best_offer) != group) return;
  exchange.order[4 * group + SlotOf(own.key)] = other.column;
  if (partner < group) return;
  const int32_t gain = static_cast<int32_t>(own.best_offer >> 32) -
                       Noise(exchange.temperature, own.key, other.key);
  Count(exchange.tally->gain, gain);
  if (gain < 0) Count(exchange.tally->losing_exchanges, 1);
}

}  // namespace gpumemd::kernels::sparsity

#endif  // GPUMEMD_KERNELS_SPARSITY_EXCHANGE_H_
