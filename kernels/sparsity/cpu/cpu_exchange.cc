#include <algorithm>
#include <cstdlib>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels/sparsity/sparsity_kernels.h"

namespace gpumemd::kernels::sparsity {
namespace {

// Groups whose lots stay in the cache while the others pass by.
constexpr uint32_t kBand = 8;

GPUMEMD_PORTABLE int32_t Distance(const uint8_t* a, const uint8_t* b,
                                  uint32_t bytes) {
  int32_t sum = 0;
  for (uint32_t i = 0; i < bytes; ++i) sum += std::abs(a[i] - b[i]);
  return sum;
}

GPUMEMD_PORTABLE void PutUp(const Exchange& exchange, uint64_t round,
                            uint32_t group) {
  const uint64_t key = KeyOf(exchange, round, group);
  const auto member = [&](uint32_t i) {
    return exchange.order[4 * group + (SlotOf(key) + i) % 4];
  };
  const uint8_t* own = exchange.Column(member(0));
  const uint8_t* a = exchange.Column(member(1));
  const uint8_t* b = exchange.Column(member(2));
  const uint8_t* c = exchange.Column(member(3));
  uint8_t* lot = exchange.Lot(group);
  const uint64_t pitch = exchange.pitch;
  int32_t distance = 0;
#pragma GCC ivdep
  for (uint64_t i = 0; i < pitch; ++i) {
    const uint8_t x = own[i];
    const uint8_t median =
        Larger(Smaller(a[i], b[i]), Smaller(Larger(a[i], b[i]), c[i]));
    lot[i] = median;
    lot[pitch + i] = x;
    distance += std::abs(median - x);
  }
  exchange.BidsOf(round)[group] = {key, 0, member(0), distance};
}

void PutUpPortably(const Exchange& exchange, uint64_t round, uint32_t group) {
  PutUp(exchange, round, group);
}

// Scores the groups of one band against every later group.
void ScorePortably(const Exchange& exchange, Bid* bids, uint32_t band) {
  const uint32_t pitch = exchange.pitch;
  for (uint32_t j = band + 1; j < exchange.groups; ++j) {
    for (uint32_t i = band; i < std::min(j, band + kBand); ++i) {
      const uint8_t *own = exchange.Lot(i), *other = exchange.Lot(j);
      Offer(bids, exchange.temperature, i, j,
            Distance(own, other + pitch, pitch) +
                Distance(own + pitch, other, pitch));
    }
  }
}

#ifdef __x86_64__
#define GPUMEMD_AVX2 __attribute__((target("avx2")))

GPUMEMD_AVX2 void PutUpWithAvx2(const Exchange& exchange, uint64_t round,
                                uint32_t group) {
  PutUp(exchange, round, group);
}

GPUMEMD_AVX2 inline __m256i Load(const uint8_t* bytes) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
}

// The totals of four vectors, in each of which every other word is a part.
GPUMEMD_AVX2 inline __m128i Totals(const __m256i* sums) {
  const __m256i low = sums[0] | _mm256_slli_epi64(sums[1], 32);
  const __m256i high = sums[2] | _mm256_slli_epi64(sums[3], 32);
  const __m256i all = _mm256_add_epi32(_mm256_unpacklo_epi64(low, high),
                                       _mm256_unpackhi_epi64(low, high));
  return _mm_add_epi32(_mm256_castsi256_si128(all),
                       _mm256_extracti128_si256(all, 1));
}

// Four groups from `i` against two from `j`. Past the end, the last repeats.
GPUMEMD_AVX2 inline void ScoreTile(const Exchange& exchange, Bid* bids,
                                   uint32_t i, uint32_t j) {
  const uint32_t last = exchange.groups - 1;
  const uint64_t pitch = exchange.pitch;
  const uint8_t *own[4], *other[2];
  for (uint32_t a = 0; a < 4; ++a) own[a] = exchange.Lot(Smaller(i + a, last));
  for (uint32_t b = 0; b < 2; ++b) {
    other[b] = exchange.Lot(Smaller(j + b, last));
  }
  __m256i sums[2][4] = {};
  for (uint64_t half = 0; half <= pitch; half += pitch) {
    for (uint64_t at = 0; at < pitch; at += kColumnAlignment) {
      const __m256i first = Load(other[0] + pitch - half + at);
      const __m256i second = Load(other[1] + pitch - half + at);
      for (int a = 0; a < 4; ++a) {
        const __m256i bytes = Load(own[a] + half + at);
        sums[0][a] += _mm256_sad_epu8(bytes, first);
        sums[1][a] += _mm256_sad_epu8(bytes, second);
      }
    }
  }
  alignas(16) int32_t crossed[2][4];
  for (int b = 0; b < 2; ++b) {
    _mm_store_si128(reinterpret_cast<__m128i*>(crossed[b]), Totals(sums[b]));
  }
  for (uint32_t b = 0; b < 2 && j + b <= last; ++b) {
    for (uint32_t a = 0; a < 4 && i + a < j + b; ++a) {
      Offer(bids, exchange.temperature, i + a, j + b, crossed[b][a]);
    }
  }
}

GPUMEMD_AVX2 void ScoreWithAvx2(const Exchange& exchange, Bid* bids,
                                uint32_t band) {
  for (uint32_t j = band; j < exchange.groups; j += 2) {
    for (uint32_t i = band; i < band + kBand && i <= j; i += 4) {
      ScoreTile(exchange, bids, i, j);
    }
  }
}
#endif

}  // namespace

absl::Status CpuKernels::Play(const Exchange& exchange, uint64_t first,
                              uint64_t count) const {
  auto* put_up = PutUpPortably;
  auto* score = ScorePortably;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    put_up = PutUpWithAvx2;
    score = ScoreWithAvx2;
  }
#endif
  const uint32_t groups = exchange.groups;
  const bool worth_threads =
      uint64_t{groups} * groups * exchange.pitch >= uint64_t{1} << 24;
  for (uint64_t round = first; round < first + count; ++round) {
    Bid* bids = exchange.BidsOf(round);
    if (worth_threads) {
#pragma omp parallel
      {
#pragma omp for schedule(static)
        for (uint32_t i = 0; i < groups; ++i) put_up(exchange, round, i);
#pragma omp for schedule(dynamic) nowait
        for (uint32_t i = 0; i < groups; i += kBand) score(exchange, bids, i);
      }
    } else {
      for (uint32_t i = 0; i < groups; ++i) put_up(exchange, round, i);
      for (uint32_t i = 0; i < groups; i += kBand) score(exchange, bids, i);
    }
    for (uint32_t i = 0; i < groups; ++i) Settle(exchange, round, i);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::kernels::sparsity
