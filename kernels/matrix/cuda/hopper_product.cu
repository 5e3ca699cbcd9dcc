// A symmetric product in one launch, for compute capability 9.0. CUTLASS's main
// loop multiplies each tile of one triangle. This file chooses the tiles, and
// stores each with its mirror image, which cuBLAS cannot do.
//
// A block has three warp groups. One loads the factors, and the other two take
// turns: while one multiplies a tile, the other stores its last.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/runtime.h"
#include "kernels/float_type.h"
#include "kernels/matrix/cuda/triangle.cuh"
#include "kernels/matrix/matrix_kernels.h"

// CUTLASS's headers need this order. They come last because they turn a warning
// into an error for all that follows.
// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/gemm.h>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
// clang-format on

namespace gpumemd::kernels::matrix {
namespace {

using Half = cutlass::half_t;

constexpr int kSide = kHopperTileSide;
constexpr int kDepth = 64;  // Of one stage of the main loop.
constexpr int kStages = 6;
constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;

// kTall is for factors that are stored with the summed index outermost.
template <bool kTall>
struct Types {
  using Tile =
      cute::Shape<cute::Int<kSide>, cute::Int<kSide>, cute::Int<kDepth>>;
  // Blocks that share their loads are no faster on an H200.
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Stride =
      std::conditional_t<kTall, cute::Stride<cute::_1, int64_t, int64_t>,
                         cute::Stride<int64_t, cute::_1, int64_t>>;
  using Swizzle =
      std::conditional_t<kTall, cute::GMMA::Layout_MN_SW128_Atom<Half>,
                         cute::GMMA::Layout_K_SW128_Atom<Half>>;
  static constexpr auto kMajor =
      kTall ? cute::GMMA::Major::MN : cute::GMMA::Major::K;
  using Mma = decltype(cute::make_tiled_mma(
      cute::SM90_64x128x16_F32F16F16_SS<kMajor, kMajor>{}));
  using Loop = cutlass::gemm::collective::CollectiveMma<
      cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<
          kStages, Cluster, cutlass::gemm::KernelTmaWarpSpecializedPingpong>,
      Tile, Half, Stride, Half, Stride, Mma, cute::SM90_TMA_LOAD, Swizzle, void,
      cute::identity, cute::SM90_TMA_LOAD, Swizzle, void, cute::identity>;
};

// The two multiplying groups pass this back and forth twice for each tile: for
// the tensor cores, and for Shared::square.
using Turns = cutlass::OrderedSequenceBarrier<2, 2>;
// The padding spreads a column over the banks.
using Square = uint16_t[kSide][kSide + 8];

template <typename Loop>
struct Shared {
  typename Loop::TensorStorage factors;
  alignas(16) Square square;
  alignas(16) typename Loop::PipelineStorage pipeline;
  Turns::SharedStorage turns;
};

// The tiles of one matrix's triangle.
__host__ __device__ uint32_t TilesOfEach(const Batch& result) {
  const uint32_t across = (result.rows + kSide - 1) / kSide;
  return across * (across + 1) / 2;
}

struct Place {
  int row;
  int column;
  int matrix;
};

__device__ Place PlaceOf(uint32_t tile, const SymmetricProduct& job) {
  const uint32_t each = TilesOfEach(job.result.matrices);
  const uint2 place = InTriangle(tile % each);
  const uint32_t matrix =
      job.backwards ? job.left.count - 1 - tile / each : tile / each;
  return {static_cast<int>(place.x), static_cast<int>(place.y),
          static_cast<int>(matrix)};
}

// A thread's part of a tile, as pairs of neighbours in a row. A warp has 16
// rows of each half of the tile, in blocks of 8 by 8 elements.
struct Fragment {
  static constexpr int kPairs = kSide * kSide / kGroupThreads / 2;

  // The corner of the block that has pair `i` of this warp's threads.
  static __device__ int Top(int i) {
    return i / 32 * 64 +
           static_cast<int>(threadIdx.x) % kGroupThreads / 32 * 16 + i % 2 * 8;
  }
  static __device__ int Left(int i) { return i % 32 / 2 * 8; }

  uint32_t pairs[kPairs];
};

// Scales the sums, adds the other terms, and rounds once.
template <typename Sums>
__device__ __forceinline__ Fragment Finish(const Sums& sums,
                                           const SymmetricProduct& job,
                                           Place place) {
  const Batch& result = job.result.matrices;
  const void* addend = job.result.addend;
  const uint32_t top = place.row * kSide + threadIdx.x % 32 / 4;
  const uint32_t left = place.column * kSide + threadIdx.x % 4 * 2;
  Fragment fragment = {};
  if (addend != nullptr) {
    const auto* added =
        static_cast<const uint16_t*>(addend) + place.matrix * result.stride;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      const uint32_t row = top + Fragment::Top(i);
      const uint32_t column = left + Fragment::Left(i);
      if (row >= result.rows || column >= result.rows) continue;
      fragment.pairs[i] = *reinterpret_cast<const uint32_t*>(
          added + uint64_t{row} * result.leading + column);
    }
  }
#pragma unroll
  for (int i = 0; i < Fragment::kPairs; ++i) {
    const uint32_t row = top + Fragment::Top(i);
    const uint32_t column = left + Fragment::Left(i);
    const uint32_t added = fragment.pairs[i];
    const auto element = [&](int j) -> uint32_t {
      const float others =
          fmaf(job.result.factor,
               Float16::Widen(static_cast<uint16_t>(added >> (16 * j))),
               row == column + j ? job.result.diagonal : 0);
      return Float16::Narrow(fmaf(job.scale, sums(2 * i + j), others));
    };
    fragment.pairs[i] = element(0) | element(1) << 16;
  }
  return fragment;
}

// Stores a tile, or its mirror image. It goes through shared memory, so that
// each thread writes whole octets of a row. The result is symmetric to the bit,
// which makes the iteration several times as exact.
template <bool kImage>
__device__ __forceinline__ void Store(const Fragment& fragment,
                                      const Batch& result, Place place,
                                      Square& square) {
  using Stage = std::conditional_t<kImage, cute::SM90_U16x8_STSM_T,
                                   cute::SM90_U32x4_STSM_N>;
  const auto meet = [] { cutlass::arch::NamedBarrier::sync(kGroupThreads, 0); };
  // Four blocks go at once, and each thread names one row of one of them.
  const int block = static_cast<int>(threadIdx.x) % 32 / 8;
  const int line = static_cast<int>(threadIdx.x) % 8;
#pragma unroll
  for (int i = 0; i < Fragment::kPairs; i += 4) {
    const int top = Fragment::Top(i) + block % 2 * 8;
    const int left = Fragment::Left(i) + block / 2 * 8;
    uint16_t& to = kImage ? square[left + line][top] : square[top + line][left];
    const uint32_t* from = fragment.pairs + i;
    Stage::copy(from[0], from[1], from[2], from[3],
                reinterpret_cast<cute::uint128_t&>(to));
  }
  meet();
  constexpr uint32_t kOctets = kSide / 8;  // Of a row.
  const uint32_t top = (kImage ? place.column : place.row) * kSide;
  const uint32_t left = (kImage ? place.row : place.column) * kSide;
  const uint32_t column = threadIdx.x % kOctets * 8;
  auto* values =
      static_cast<uint16_t*>(result.data) + place.matrix * result.stride;
#pragma unroll
  for (uint32_t first = 0; first < kSide; first += kGroupThreads / kOctets) {
    const uint32_t row = first + threadIdx.x % kGroupThreads / kOctets;
    if (top + row >= result.rows || left + column >= result.rows) continue;
    // On the diagonal, the image gives the octets that lie wholly above it.
    if (top == left && (column > row) != kImage) continue;
    auto octet = BitCast<cuda::Pack<uint16_t, 8>>(
        reinterpret_cast<const uint4&>(square[row][column]));
    if (top == left && row / 8 == column / 8) {
#pragma unroll
      for (uint32_t i = 1; i < 8; ++i) {
        if (column + i > row) octet.values[i] = square[column + i][row];
      }
    }
    __stcg(reinterpret_cast<uint4*>(
               values + uint64_t{top + row} * result.leading + left + column),
           BitCast<uint4>(octet));
  }
  meet();
}

__host__ __device__ auto ShapeOf(const SymmetricProduct& job) {
  const auto side = static_cast<int>(job.result.matrices.rows);
  return cute::make_shape(
      side, side, static_cast<int>(job.tall ? job.left.rows : job.left.columns),
      static_cast<int>(job.left.count));
}

template <bool kTall>
__global__ void __launch_bounds__(kThreads, 1)
    SymmetricProductKernel(const __grid_constant__
                           typename Types<kTall>::Loop::Params factors,
                           const SymmetricProduct job) {
  using T = Types<kTall>;
  using Loop = typename T::Loop;
  using Pipeline = typename Loop::MainloopPipeline;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<Loop>*>(memory);

  const int group = cutlass::canonical_warp_group_idx();
  const int thread = static_cast<int>(threadIdx.x) % kGroupThreads;
  const bool loads = cutlass::canonical_warp_idx_sync() == 0;
  if (threadIdx.x == 0) Loop::prefetch_tma_descriptors(factors);
  typename Pipeline::Params roles;
  if (loads) roles.role = Pipeline::ThreadCategory::Producer;
  if (group > 0) roles.role = Pipeline::ThreadCategory::Consumer;
  roles.is_leader = thread == 0;
  roles.num_consumers = kGroupThreads;
  roles.transaction_bytes = factors.tma_transaction_bytes;
  Pipeline pipeline(shared.pipeline, roles, typename T::Cluster{});
  Turns turns(shared.turns,
              {static_cast<uint32_t>(group - 1), uint32_t{kGroupThreads}});
  __syncthreads();

  Loop loop;
  const Batch& result = job.result.matrices;
  const uint32_t tiles = TilesOfEach(result) * result.count;
  const int stages = (cute::get<2>(ShapeOf(job)) + kDepth - 1) / kDepth;
  if (group == 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (!loads) return;
    const auto inputs = loop.load_init(ShapeOf(job), factors);
    auto state = cutlass::make_producer_start_state<Pipeline>();
    for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const auto [row, column, matrix] = PlaceOf(tile, job);
      loop.load(factors, pipeline, state, inputs,
                cute::make_coord(row, column, cute::_, matrix),
                cute::make_coord_iterator(stages), stages, thread,
                /*block_rank_in_cluster=*/0, shared.factors);
      state.advance(stages);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    typename Loop::PipelineState state;
    state.advance((group - 1) * stages);
    for (uint32_t tile = blockIdx.x + (group - 1) * gridDim.x; tile < tiles;
         tile += 2 * gridDim.x) {
      const Place place = PlaceOf(tile, job);
      auto sums = cute::partition_fragment_C(
          typename T::Mma{}, cute::take<0, 2>(typename T::Tile{}));
      turns.wait();
      loop.mma(pipeline, state, sums, stages, thread, shared.factors, factors);
      turns.arrive();
      loop.mma_tail(pipeline, state, stages);
      cute::warpgroup_fence_operand(sums);
      state.advance(2 * stages);
      const Fragment fragment = Finish(sums, job, place);
      turns.wait();
      Store<false>(fragment, result, place, shared.square);
      Store<true>(fragment, result, place, shared.square);
      turns.arrive();
    }
  }
}

template <bool kTall>
cudaError_t Launch(const SymmetricProduct& job, uint32_t blocks,
                   Stream stream) {
  using T = Types<kTall>;
  using Loop = typename T::Loop;
  const auto stride_of = [](const Batch& batch) {
    typename T::Stride stride;
    cute::get<kTall ? 1 : 0>(stride) = batch.leading;
    cute::get<2>(stride) = static_cast<int64_t>(batch.stride);
    return stride;
  };
  const auto* kernel =
      reinterpret_cast<const void*>(SymmetricProductKernel<kTall>);
  constexpr size_t kBytes = sizeof(Shared<Loop>);
  const cudaError_t error = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error != cudaSuccess) return error;
  typename Loop::Params factors = Loop::to_underlying_arguments(
      ShapeOf(job),
      {static_cast<const Half*>(job.left.data), stride_of(job.left),
       static_cast<const Half*>(job.right.data), stride_of(job.right)},
      nullptr);
  SymmetricProduct copy = job;
  void* arguments[] = {&factors, &copy};
  const uint32_t tiles = TilesOfEach(job.result.matrices) * job.left.count;
  return cudaLaunchKernel(kernel, std::min(tiles, blocks), kThreads, arguments,
                          kBytes, stream);
}

}  // namespace

absl::Status MultiplyOnHopper(int ordinal, const SymmetricProduct& job,
                              uint32_t multiprocessors, Stream stream) {
  return cuda::OnDevice(ordinal, "multiply symmetric matrices", [&] {
    return (job.tall ? Launch<true> : Launch<false>)(job, multiprocessors,
                                                     stream);
  });
}

}  // namespace gpumemd::kernels::matrix
