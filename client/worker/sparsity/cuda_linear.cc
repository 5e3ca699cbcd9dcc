// In cuSPARSELt's column-major terms the product is output^T = weight *
// input^T, so the sparse matrix is on the left and nothing is transposed in
// memory.

#include <library_types.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/worker/backend/backend.h"
#include "client/worker/sparsity/cusparselt.h"
#include "client/worker/sparsity/linear.h"
#include "kernels/cuda/runtime.h"
#include "platform/status_macros.h"

namespace gpumemd::sparsity::internal {
namespace {

using kernels::cuda::DeviceScope;
using kernels::cuda::Event;
using kernels::cuda::Releaser;
using kernels::cuda::ToStatus;
using Opaque = Cusparselt::Opaque;

constexpr uint32_t kAlignment = 16;
// On an H100, cuSPARSELt 0.8.0 lists 52 algorithms for fp16. Some hit an
// illegal instruction, as does the library's own search, and trying the first
// 36 did not return. So only the default one is used.
constexpr int32_t kSafeFloat16Algorithms = 1;

// One of the library's structures. They point at each other, so none may move.
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (destroy_ != nullptr && getpid() == owner_) destroy_(&opaque_);
  }

  // Takes the result of initialising it.
  absl::Status Adopt(int code, int (*destroy)(const Opaque*),
                     std::string_view action) {
    if (code == 0) destroy_ = destroy;
    return Cusparselt::Check(code, action);
  }
  Opaque* get() { return &opaque_; }

 private:
  Opaque opaque_ = {};
  int (*destroy_)(const Opaque*) = nullptr;
  pid_t owner_ = getpid();
};

// Held around every use of a handle.
std::mutex library_mutex;

// One for each GPU, for the life of the process. That GPU must be current.
absl::StatusOr<const Opaque*> SharedHandle(const Cusparselt& api, int ordinal) {
  static auto* const handles = new std::map<int, Opaque>();
  const auto [found, is_new] = handles->try_emplace(ordinal);
  if (const int code = is_new ? api.init(&found->second) : 0; code != 0) {
    handles->erase(found);
    return Cusparselt::Check(code, "start");
  }
  return &found->second;
}

struct Plan {
  uint64_t rows = 0;
  int32_t algorithm = 0;
  int32_t algorithm_count = 0;
  // A CUDA graph may replay it at any time.
  bool captured = false;
  Owned input, output, product, selection, plan;
  size_t workspace_bytes = 0;
  std::shared_ptr<Scratch> workspace;
};

// Private methods expect the GPU to be current.
class CudaLinear final : public Linear {
 public:
  CudaLinear(const Cusparselt& api, int ordinal, const Options& options)
      : api_(api),
        ordinal_(ordinal),
        outputs_(static_cast<int64_t>(options.outputs)),
        inputs_(static_cast<int64_t>(options.inputs)),
        type_(options.dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF),
        bias_(options.bias) {}

  absl::Status Load(const void* weight, Stream stream) {
    const std::lock_guard lock(library_mutex);
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(ToStatus(scope.error(), "select the GPU"));
    ASSIGN_OR_RETURN(handle_, SharedHandle(api_, ordinal_));
    RETURN_IF_ERROR(weight_.Adopt(
        api_.structured_init(handle_, weight_.get(), inputs_, outputs_, inputs_,
                             kAlignment, type_, Cusparselt::kColumnMajor,
                             Cusparselt::kHalfSparse),
        api_.matrix_destroy, "describe the weight"));
    RETURN_IF_ERROR(CheckPruned(weight, stream));
    size_t bytes = 0, scratch_bytes = 0;
    RETURN_IF_ERROR(Cusparselt::Check(
        api_.compressed_size(handle_, weight_.get(), &bytes, &scratch_bytes),
        "size the weight"));
    ASSIGN_OR_RETURN(compressed_, Allocate(bytes));
    ASSIGN_OR_RETURN(const Scratch scratch, Allocate(scratch_bytes));
    RETURN_IF_ERROR(Cusparselt::Check(
        api_.compress(handle_, weight_.get(), 1, Cusparselt::kTransposed,
                      weight, compressed_.get(), scratch.get(), stream),
        "compress the weight"));
    return ToStatus(cudaStreamSynchronize(stream), "compress the weight");
  }

  absl::StatusOr<Choice> Tune(const Batch& batch, Stream stream) override {
    RETURN_IF_ERROR(CheckBatch(batch));
    const std::lock_guard lock(library_mutex);
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(ToStatus(scope.error(), "select the GPU"));
    ASSIGN_OR_RETURN(const auto first, MakePlan(batch.rows, 0));
    std::vector<Choice> choices;
    absl::Status failure = absl::InternalError("cuSPARSELt has no algorithm");
    for (int32_t id = 0; id < first->algorithm_count; ++id) {
      // Not every algorithm takes every shape.
      const absl::StatusOr<absl::Duration> time = Time(batch, id, 2, stream);
      if (time.ok()) choices.push_back({id, *time});
      if (time.ok()) continue;
      failure = time.status();
      RETURN_IF_ERROR(
          ToStatus(cudaStreamSynchronize(stream), "run a sparse product"));
    }
    if (choices.empty()) return failure;
    // The leaders run again for longer, as the clock rate falls under load.
    std::ranges::sort(choices, {}, &Choice::time);
    choices.resize(std::min<size_t>(choices.size(), 4));
    for (Choice& choice : choices) {
      ASSIGN_OR_RETURN(choice.time, Time(batch, choice.algorithm, 20, stream));
    }
    return std::ranges::min(choices, {}, &Choice::time);
  }

  absl::Status Forward(const Batch& batch, int32_t algorithm,
                       Stream stream) override {
    RETURN_IF_ERROR(CheckBatch(batch));
    const std::lock_guard lock(library_mutex);
    const DeviceScope scope(ordinal_);
    RETURN_IF_ERROR(ToStatus(scope.error(), "select the GPU"));
    auto found = std::ranges::find_if(plans_, [&](const auto& plan) {
      return plan->rows == batch.rows && plan->algorithm == algorithm;
    });
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RETURN_IF_ERROR(ToStatus(cudaStreamIsCapturing(stream, &capture),
                             "run a sparse product"));
    const bool capturing = capture != cudaStreamCaptureStatusNone;
    if (found == plans_.end()) {
      if (capturing) {
        return absl::FailedPreconditionError(
            "a graph is being captured; run this shape once before");
      }
      ASSIGN_OR_RETURN(auto plan, MakePlan(batch.rows, algorithm));
      if (plans_.size() >= kMaxPlans) Evict();
      if (plan->workspace_bytes > workspace_bytes_) {
        workspace_ = plan->workspace;
        workspace_bytes_ = plan->workspace_bytes;
      }
      found = plans_.insert(plans_.begin(), std::move(plan));
    }
    plans_.splice(plans_.begin(), plans_, found);
    (*found)->captured |= capturing;
    return Launch(**found, batch, stream);
  }

 private:
  static constexpr size_t kMaxPlans = 128;

  void Evict() {
    const auto oldest =
        std::find_if(plans_.rbegin(), plans_.rend(),
                     [](const auto& plan) { return !plan->captured; });
    if (oldest != plans_.rend()) plans_.erase(std::next(oldest).base());
  }

  static absl::Status CheckBatch(const Batch& batch) {
    const auto usable = [](const void* data) {
      return data != nullptr &&
             reinterpret_cast<uintptr_t>(data) % kAlignment == 0;
    };
    if (batch.rows != 0 && batch.rows % kRowMultiple == 0 &&
        batch.rows < uint64_t{1} << 31 && usable(batch.input) &&
        usable(batch.output)) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrFormat(
        "a sparse Linear takes a multiple of %d rows, aligned to %d bytes; pad "
        "or copy these %d",
        kRowMultiple, kAlignment, batch.rows));
  }

  absl::StatusOr<Scratch> Allocate(size_t bytes) const {
    void* memory = nullptr;
    if (bytes == 0) return Scratch();
    RETURN_IF_ERROR(
        ToStatus(cudaMalloc(&memory, bytes), "allocate for a sparse Linear"));
    return Scratch(static_cast<char*>(memory), Releaser(ordinal_, cudaFree));
  }

  // Compressing a weight that is not 2:4 would silently change it.
  absl::Status CheckPruned(const void* weight, Stream stream) {
    constexpr char kAction[] = "check the weight";
    const auto size = static_cast<uint64_t>(outputs_ * inputs_);
    ASSIGN_OR_RETURN(const Scratch scratch,
                     Allocate(size + size / 8 + sizeof(uint32_t)));
    auto* metadata = reinterpret_cast<uint8_t*>(scratch.get() + size);
    auto* fault = reinterpret_cast<uint32_t*>(metadata + size / 8);
    uint32_t invalid = 0;
    RETURN_IF_ERROR(
        ToStatus(cudaMemsetAsync(fault, 0, sizeof(invalid), stream), kAction));
    // Both 16-bit formats have the same zeros.
    RETURN_IF_ERROR(Compress(Device::Gpu(ordinal_), weight,
                             {scratch.get(), metadata, DType::kBFloat16, size},
                             fault, stream));
    RETURN_IF_ERROR(ToStatus(cudaMemcpyAsync(&invalid, fault, sizeof(invalid),
                                             cudaMemcpyDeviceToHost, stream),
                             kAction));
    RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream), kAction));
    if (invalid == 0) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the weight is not 2:4 along its inputs; prune it first");
  }

  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(uint64_t rows,
                                                 int32_t algorithm) {
    auto made = std::make_unique<Plan>();
    made->rows = rows;
    made->algorithm = algorithm;
    const Opaque* handle = handle_;
    const auto describe = [&](Owned& matrix, int64_t width) {
      return matrix.Adopt(
          api_.dense_init(handle, matrix.get(), width,
                          static_cast<int64_t>(rows), width, kAlignment, type_,
                          Cusparselt::kColumnMajor),
          api_.matrix_destroy, "describe the batch");
    };
    RETURN_IF_ERROR(describe(made->input, inputs_));
    RETURN_IF_ERROR(describe(made->output, outputs_));
    Opaque *product = made->product.get(), *selection = made->selection.get();
    int code = api_.product_init(handle, product, Cusparselt::kTransposed,
                                 Cusparselt::kAsIs, weight_.get(),
                                 made->input.get(), made->output.get(),
                                 made->output.get(), Cusparselt::kCompute32F);
    if (code == 0 && bias_ != nullptr) {
      code = api_.product_set(handle, product, Cusparselt::kBiasPointer,
                              static_cast<const void*>(&bias_), sizeof(bias_));
    }
    RETURN_IF_ERROR(Cusparselt::Check(code, "describe the product"));
    RETURN_IF_ERROR(made->selection.Adopt(
        api_.selection_init(handle, selection, product,
                            Cusparselt::kDefaultAlgorithms),
        api_.selection_destroy, "list its algorithms"));
    RETURN_IF_ERROR(Cusparselt::Check(
        api_.selection_get(handle, selection, Cusparselt::kAlgorithmCount,
                           &made->algorithm_count, sizeof(int32_t)),
        "list its algorithms"));
    if (type_ == CUDA_R_16F) {
      made->algorithm_count =
          std::min(made->algorithm_count, kSafeFloat16Algorithms);
    }
    if (algorithm < 0 || algorithm >= made->algorithm_count) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "there is no algorithm %d; pass one that Tune chose", algorithm));
    }
    RETURN_IF_ERROR(Cusparselt::Check(
        api_.selection_set(handle, selection, Cusparselt::kAlgorithm,
                           &algorithm, sizeof(algorithm)),
        "select an algorithm"));
    RETURN_IF_ERROR(made->plan.Adopt(
        api_.plan_init(handle, made->plan.get(), product, selection),
        api_.plan_destroy, "plan the product"));
    RETURN_IF_ERROR(Cusparselt::Check(
        api_.workspace_size(handle, made->plan.get(), &made->workspace_bytes),
        "size its workspace"));
    made->workspace = workspace_;
    if (made->workspace_bytes > workspace_bytes_) {
      ASSIGN_OR_RETURN(Scratch larger, Allocate(made->workspace_bytes));
      made->workspace = std::make_shared<Scratch>(std::move(larger));
    }
    return made;
  }

  absl::Status Launch(Plan& plan, const Batch& batch, Stream stream) {
    const float one = 1, zero = 0;
    return Cusparselt::Check(
        api_.multiply(handle_, plan.plan.get(), &one, compressed_.get(),
                      batch.input, &zero, batch.output, batch.output,
                      plan.workspace->get(), &stream, 1),
        "multiply");
  }

  absl::StatusOr<absl::Duration> Time(const Batch& batch, int32_t algorithm,
                                      int repeats, Stream stream) {
    ASSIGN_OR_RETURN(const auto plan, MakePlan(batch.rows, algorithm));
    constexpr char kAction[] = "time a sparse product";
    Event marks[2];
    for (Event& mark : marks) {
      cudaEvent_t event = nullptr;
      RETURN_IF_ERROR(ToStatus(cudaEventCreate(&event), kAction));
      mark = Event(event, Releaser(ordinal_, cudaEventDestroy));
    }
    RETURN_IF_ERROR(Launch(*plan, batch, stream));
    RETURN_IF_ERROR(ToStatus(cudaEventRecord(marks[0].get(), stream), kAction));
    for (int i = 0; i < repeats; ++i) {
      RETURN_IF_ERROR(Launch(*plan, batch, stream));
    }
    RETURN_IF_ERROR(ToStatus(cudaEventRecord(marks[1].get(), stream), kAction));
    RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(marks[1].get()), kAction));
    float elapsed = 0;
    RETURN_IF_ERROR(
        ToStatus(cudaEventElapsedTime(&elapsed, marks[0].get(), marks[1].get()),
                 kAction));
    return absl::Milliseconds(elapsed) / repeats;
  }

  const Cusparselt& api_;
  int ordinal_;
  int64_t outputs_;
  int64_t inputs_;
  int type_;
  const void* bias_;
  const Opaque* handle_ = nullptr;
  Owned weight_;
  Scratch compressed_;
  // The largest so far, which later plans share.
  std::shared_ptr<Scratch> workspace_ = std::make_shared<Scratch>();
  size_t workspace_bytes_ = 0;
  std::list<std::unique_ptr<Plan>> plans_;  // The last one used comes first.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Linear>> MakeCudaLinear(
    int ordinal, const Linear::Options& options, Stream stream) {
  ASSIGN_OR_RETURN(const Cusparselt* api, Cusparselt::Load());
  auto linear = std::make_unique<CudaLinear>(*api, ordinal, options);
  RETURN_IF_ERROR(linear->Load(options.weight, stream));
  return std::unique_ptr<Linear>(std::move(linear));
}

}  // namespace gpumemd::sparsity::internal
