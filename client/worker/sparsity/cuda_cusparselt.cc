#include <string>

#include "absl/strings/str_format.h"
#include "client/worker/sparsity/cusparselt.h"
#include "platform/shared_library.h"
#include "platform/status_macros.h"

namespace gpumemd::sparsity::internal {
namespace {

absl::StatusOr<Cusparselt> Open() {
  ASSIGN_OR_RETURN(
      SharedLibrary library,
      SharedLibrary::Open(
          {.product = "cuSPARSELt",
           .remedy = "install 0.8 or later (nvidia-cusparselt from PyPI)",
           .variable = "GPUMEMD_CUSPARSELT_LIBRARY",
           .names = {"libcusparseLt.so.0"},
           .probe = "cusparseLtInit"}));
  absl::Status status;
  const auto find = [&](auto& function, const std::string& suffix) {
    status.Update(library.Find("cusparseLt" + suffix, function));
  };
  Cusparselt api = {};
  find(api.init, "Init");
  find(api.dense_init, "DenseDescriptorInit");
  find(api.structured_init, "StructuredDescriptorInit");
  find(api.matrix_destroy, "MatDescriptorDestroy");
  find(api.product_init, "MatmulDescriptorInit");
  find(api.product_set, "MatmulDescSetAttribute");
  find(api.selection_init, "MatmulAlgSelectionInit");
  find(api.selection_set, "MatmulAlgSetAttribute");
  find(api.selection_get, "MatmulAlgGetAttribute");
  find(api.selection_destroy, "MatmulAlgSelectionDestroy");
  find(api.plan_init, "MatmulPlanInit");
  find(api.plan_destroy, "MatmulPlanDestroy");
  find(api.workspace_size, "MatmulGetWorkspace");
  find(api.multiply, "Matmul");
  find(api.compressed_size, "SpMMACompressedSize2");
  find(api.compress, "SpMMACompress2");
  RETURN_IF_ERROR(status);
  return api;
}

}  // namespace

absl::StatusOr<const Cusparselt*> Cusparselt::Load() {
  static const auto* const loaded = new absl::StatusOr<Cusparselt>(Open());
  RETURN_IF_ERROR(loaded->status());
  return &**loaded;
}

absl::Status Cusparselt::Check(int code, std::string_view action) {
  if (code == 0) return absl::OkStatus();
  constexpr int kAllocationFailed = 2, kWrongArchitecture = 4,
                kUnsupported = 10;
  const std::string cause =
      absl::StrFormat("cuSPARSELt failed to %s, with cusparseStatus_t %d",
                      std::string(action), code);
  if (code == kAllocationFailed) {
    return absl::ResourceExhaustedError(cause + "; free some GPU memory");
  }
  if (code == kWrongArchitecture || code == kUnsupported) {
    return absl::FailedPreconditionError(
        cause + "; it lacks this GPU or shape, so use a dense product");
  }
  return absl::InternalError(cause + "; set CUSPARSELT_LOG_LEVEL=1 to see why");
}

}  // namespace gpumemd::sparsity::internal
