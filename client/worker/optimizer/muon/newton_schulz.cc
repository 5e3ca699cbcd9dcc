// For a wide X, one round is X <- Z X, where R = X X' and Z = a + b R + c R^2.
// The next round's R is then Z R Z. So a run of rounds can stay on these small
// square matrices, gather their Zs in one factor Q, and touch X only at its two
// ends. All of the squares are symmetric, so half of each is computed. A tall X
// is treated as its transpose.

#include "client/worker/optimizer/muon/newton_schulz.h"

#include <algorithm>
#include <utility>

#include "platform/status_macros.h"

namespace gpumemd::muon {
namespace {

// X and R are stored times these, which keeps their elements in the normal
// range of float16. The norms of both stay below 2.
constexpr float kScaleOfX = 256;
constexpr float kScaleOfR = 4096;

// Rounding gives R small negative eigenvalues, which each round multiplies by
// a^2. A run ends before they matter, and the next takes R from X again.
constexpr uint32_t kLongestRun = 3;

uint32_t PaddedSide(uint32_t rows, uint32_t columns) {
  return (std::min(rows, columns) + 7) / 8 * 8;
}

// A round on X costs 1.5 products of X's size, and one on the squares 1.5 of
// theirs. A matrix that is nearly square gains nothing for the lost precision.
bool IsOblong(uint32_t rows, uint32_t columns) {
  return uint64_t{std::max(rows, columns)} * 2 >=
         uint64_t{std::min(rows, columns)} * 3;
}

uint64_t SquareStride(uint32_t rows, uint32_t columns) {
  return StrideOf(uint64_t{PaddedSide(rows, columns)} *
                  std::min(rows, columns));
}

class Iteration {
 public:
  Iteration(MatrixMath& math, const Orthogonalization& job)
      : math_(math),
        polynomial_(job.iteration),
        x_(job.matrices),
        next_x_(job.matrices),
        tall_(x_.rows > x_.columns) {
    next_x_.data = job.spare;
    const uint32_t side = std::min(x_.rows, x_.columns);
    const uint64_t stride = SquareStride(x_.rows, x_.columns);
    char* room = static_cast<char*>(job.squares);
    for (Batch* square : {&r_, &q_, &z_, &spare_}) {
      *square = {room,  x_.count, side, side, PaddedSide(x_.rows, x_.columns),
                 stride};
      // Runs of one round have room for the first two only, and need no more.
      if (square == &r_ || IsOblong(x_.rows, x_.columns)) {
        room += x_.count * stride * kernels::SizeOf(math.type());
      }
    }
  }

  void* result() const { return x_.data; }

  // `scale` multiplies the X that it leaves.
  absl::Status Run(uint32_t rounds, float scale) {
    RETURN_IF_ERROR(Symmetric(
        {r_, {x_, tall_}, {x_, !tall_}, kScaleOfR / (kScaleOfX * kScaleOfX)}));
    RETURN_IF_ERROR(Polynomial(q_));
    for (uint32_t round = 1; round < rounds; ++round) {
      const Batch& z = round == 1 ? q_ : z_;
      RETURN_IF_ERROR(Symmetric(Of(spare_, r_, z)));
      RETURN_IF_ERROR(Symmetric(Of(r_, z, spare_)));
      RETURN_IF_ERROR(Polynomial(z_));
      RETURN_IF_ERROR(Symmetric(Of(spare_, z_, q_)));
      std::swap(q_, spare_);
    }
    RETURN_IF_ERROR(
        math_.Multiply(tall_ ? Product{next_x_, {x_}, {q_, true}, scale}
                             : Product{next_x_, {q_}, {x_}, scale}));
    std::swap(x_, next_x_);
    return absl::OkStatus();
  }

 private:
  // The right factor equals its transpose, which tensor cores read best.
  static Product Of(Batch result, Batch left, Batch right, float scale = 1) {
    return {result, {left}, {right, true}, scale};
  }

  absl::Status Symmetric(const Product& product) {
    return math_.MultiplySymmetric(product, {});
  }

  absl::Status Polynomial(Batch z) {
    const auto& [a, b, c, steps] = polynomial_;
    const auto scale = static_cast<float>(c / (kScaleOfR * kScaleOfR));
    return math_.MultiplySymmetric(
        Of(z, r_, r_, scale),
        {r_.data, static_cast<float>(b / kScaleOfR), static_cast<float>(a)});
  }

  MatrixMath& math_;
  NewtonSchulz polynomial_;
  Batch x_;
  Batch next_x_;
  bool tall_;
  Batch r_ = {};
  Batch q_ = {};
  Batch z_ = {};
  Batch spare_ = {};
};

}  // namespace

uint64_t SquareElements(uint32_t rows, uint32_t columns) {
  return (IsOblong(rows, columns) ? 4 : 2) * SquareStride(rows, columns);
}

absl::StatusOr<bool> Orthogonalize(MatrixMath& math,
                                   const Orthogonalization& job) {
  uint32_t left = job.iteration.steps;
  RETURN_IF_ERROR(math.Normalize(
      {job.matrices, left > 0 ? kScaleOfX : 1, job.least_norm, nullptr}));
  const uint32_t longest =
      IsOblong(job.matrices.rows, job.matrices.columns) ? kLongestRun : 1;
  Iteration iteration(math, job);
  while (left > 0) {
    // The shortest run comes first, while R's small eigenvalues are smallest.
    const uint32_t rounds = (left - 1) % longest + 1;
    left -= rounds;
    RETURN_IF_ERROR(iteration.Run(rounds, left > 0 ? 1 : 1 / kScaleOfX));
  }
  return iteration.result() == job.spare;
}

}  // namespace gpumemd::muon
