// The channel search: anneals, by rounds of kernels/sparsity/exchange.h.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/worker/sparsity/dispatch.h"
#include "client/worker/sparsity/search_matrix.h"
#include "gpumemd/sparsity.h"
#include "platform/status_macros.h"

namespace gpumemd::sparsity {
namespace {

using internal::SearchMatrix;
using kernels::sparsity::Bid;
using kernels::sparsity::Exchange;
using kernels::sparsity::Tally;

// A round compares groups^2 * pitch pairs of bytes.
constexpr double kDefaultWork = 1e11;
constexpr double kWorthGpu = 1e6;
// The GPU's grid has a limit.
constexpr uint64_t kMaxColumns = 1 << 22;

double Now() {
  const auto since = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(since).count();
}

// Steers the temperature by how often groups accept a loss, which needs no
// knowledge of the matrix. On uniform, normal and unevenly scaled matrices,
// nearly all the gain came between these two rates, per group and round.
class Thermostat {
 public:
  static constexpr double kFirstRate = 0.025;
  static constexpr double kLastRate = 0.004;
  // Stretches of rounds between two adjustments, in a long search.
  static constexpr double kStretches = 256;

  explicit Thermostat(double spread) : temperature_(1 + 1.5 * spread) {}

  // The last rounds take only gains.
  static double WarmRounds(double total) {
    return total - std::max(0.03 * total, 48.0);
  }

  uint32_t temperature() const { return static_cast<uint32_t>(temperature_); }

  // `chances` is groups times rounds, and `warm` the share of WarmRounds done.
  void Adjust(double losing_exchanges, double chances, double warm,
              double stretches) {
    const double cooled = warm * (2 - warm);
    const double wanted =
        chances * (kFirstRate + (kLastRate - kFirstRate) * cooled);
    const double error =
        (wanted - losing_exchanges) / (std::max(wanted, losing_exchanges) + 4);
    temperature_ *= 1 + std::min(0.3, 20 / stretches) * error;
    temperature_ =
        std::clamp<double>(temperature_, 1, kernels::sparsity::kMaxTemperature);
  }

 private:
  double temperature_;
};

// The search's memory on one device, and the best order that it has reached.
class Market {
 public:
  Market(Device device, Stream stream) : device_(device), stream_(stream) {}

  absl::Status Open(const SearchMatrix& matrix, uint64_t columns,
                    uint64_t seed) {
    best_.resize(columns);
    std::iota(best_.begin(), best_.end(), 0);
    const auto groups = static_cast<uint32_t>(columns / 4);
    const uint64_t lots = matrix.bytes.size();
    const uint64_t bids = lots + uint64_t{groups} * 2 * matrix.pitch;
    const uint64_t tally = bids + uint64_t{groups} * 2 * sizeof(Bid);
    const uint64_t order = tally + sizeof(Tally);
    ASSIGN_OR_RETURN(backend_, Backend::Create(device_));
    ASSIGN_OR_RETURN(memory_,
                     backend_->Allocate(order + columns * sizeof(uint32_t)));
    char* base = memory_.get();
    exchange_ = {.columns = reinterpret_cast<uint8_t*>(base),
                 .groups = groups,
                 .pitch = matrix.pitch,
                 .seed = kernels::sparsity::Mix(seed),
                 .order = reinterpret_cast<uint32_t*>(base + order),
                 .lots = reinterpret_cast<uint8_t*>(base + lots),
                 .bids = reinterpret_cast<Bid*>(base + bids),
                 .tally = reinterpret_cast<Tally*>(base + tally)};
    RETURN_IF_ERROR(
        backend_->Write(base, AsBytes<uint8_t>(matrix.bytes), stream_));
    RETURN_IF_ERROR(backend_->Zero(exchange_.tally, sizeof(Tally), stream_));
    return backend_->Write(exchange_.order, AsBytes<uint32_t>(best_), stream_);
  }

  // Returns the number of losing exchanges made.
  absl::StatusOr<int64_t> Play(uint64_t rounds, uint32_t temperature) {
    exchange_.temperature = temperature;
    RETURN_IF_ERROR(
        internal::WithKernels(device_, stream_, [&](const auto& kernels) {
          return kernels.Play(exchange_, played_, rounds);
        }));
    played_ += rounds;
    const int64_t before = tally_.losing_exchanges;
    RETURN_IF_ERROR(
        backend_->Read(&tally_, exchange_.tally, sizeof(Tally), stream_));
    if (tally_.gain > best_gain_) {
      best_gain_ = tally_.gain;
      RETURN_IF_ERROR(backend_->Read(best_.data(), exchange_.order,
                                     best_.size() * sizeof(uint32_t), stream_));
    }
    return tally_.losing_exchanges - before;
  }

  double groups() const { return exchange_.groups; }
  double played() const { return static_cast<double>(played_); }
  std::vector<int64_t> best() const { return {best_.begin(), best_.end()}; }

 private:
  Device device_;
  Stream stream_;
  std::unique_ptr<Backend> backend_;
  Scratch memory_;
  Exchange exchange_ = {};
  uint64_t played_ = 0;
  Tally tally_ = {};
  int64_t best_gain_ = 0;
  std::vector<uint32_t> best_;
};

// Plays `total` rounds or, given a deadline, as many as will fit.
absl::Status Anneal(Market& market, Thermostat thermostat, double total,
                    std::optional<double> deadline,
                    const std::function<bool(double)>& progress) {
  const double start = Now();
  double reported = 0;
  while (true) {
    const double played = market.played(), now = Now();
    if (deadline.has_value()) {
      if (now >= *deadline) break;
      total = played == 0 ? 1 : played * (*deadline - start) / (now - start);
    }
    if (total - played < 1) break;
    if (progress && now - reported >= 0.05) {
      if (!progress(played / total)) {
        return absl::CancelledError("the channel search was cancelled");
      }
      reported = now;
    }
    // Short stretches at first, since the clock's early estimates are poor.
    const double stretch = std::max(2.0, total / Thermostat::kStretches);
    const double rounds =
        std::floor(std::min({stretch, total - played, 1 + played, 4096.0}));
    const double warm = Thermostat::WarmRounds(total);
    ASSIGN_OR_RETURN(const int64_t losing,
                     market.Play(static_cast<uint64_t>(rounds),
                                 played < warm ? thermostat.temperature() : 0));
    if (played >= warm) continue;
    thermostat.Adjust(static_cast<double>(losing), market.groups() * rounds,
                      played / warm, total / stretch);
  }
  return absl::OkStatus();
}

absl::Status Check(uint64_t size, uint64_t columns,
                   const SearchOptions& options) {
  if (columns == 0 || columns % 4 != 0 || columns > kMaxColumns ||
      size % columns != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot search %d elements in %d columns; the columns must be a "
        "multiple of 4, up to %d, and fill every row",
        size, columns, kMaxColumns));
  }
  if (!std::isfinite(options.effort) || options.effort <= 0) {
    return absl::InvalidArgumentError("the effort must be a positive number");
  }
  if (options.budget.has_value() &&
      (*options.budget < absl::ZeroDuration() ||
       *options.budget == absl::InfiniteDuration())) {
    return absl::InvalidArgumentError(
        "the time budget must be finite, and 0 seconds or more");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChannelOrder> SearchChannelOrder(std::span<const float> matrix,
                                                uint64_t columns,
                                                const SearchOptions& options) {
  const double start = Now();
  RETURN_IF_ERROR(Check(matrix.size(), columns, options));
  ASSIGN_OR_RETURN(const SearchMatrix prepared,
                   internal::PrepareSearch(matrix, columns));
  ChannelOrder result = {.order = std::vector<int64_t>(columns),
                         .bound = prepared.bound};
  std::iota(result.order.begin(), result.order.end(), 0);
  result.kept_after = result.kept_before =
      internal::KeptMagnitude(matrix, result.order);
  if (columns == 4 || prepared.pitch == 0) return result;

  const double groups = static_cast<double>(columns) / 4;
  const double work = groups * groups * prepared.pitch;
  Market market(work >= kWorthGpu ? options.device : Device::Host(),
                options.stream);
  RETURN_IF_ERROR(market.Open(prepared, columns, options.seed));
  const double rounds =
      std::clamp(kDefaultWork / work, 64.0, std::min(500 * groups, 2e4));
  std::optional<double> deadline;
  if (options.budget.has_value()) {
    // Finishing takes less time than starting did.
    const double seconds = absl::ToDoubleSeconds(*options.budget);
    deadline = start + 0.97 * seconds - (Now() - start) / 2;
  }
  RETURN_IF_ERROR(Anneal(market, Thermostat(prepared.spread),
                         std::ceil(rounds * options.effort), deadline,
                         options.progress));
  // The search saw rounded values, so the true ones have the last word.
  std::vector<int64_t> order = market.best();
  if (const double kept = internal::KeptMagnitude(matrix, order);
      kept > result.kept_before) {
    result.order = std::move(order);
    result.kept_after = kept;
  }
  return result;
}

}  // namespace gpumemd::sparsity
