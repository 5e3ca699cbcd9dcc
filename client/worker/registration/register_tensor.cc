// Communicator::Register.

#include <optional>

#include "client/worker/collectives/collectives.h"
#include "gpumemd/registration.h"
#include "platform/status_macros.h"

namespace gpumemd {

absl::Status Communicator::Register(const Tensor& tensor) {
  const std::optional<Pool> pool = Pool::Of(tensor);
  if (!pool) return absl::InvalidArgumentError("the tensor lies in no pool");
  ASSIGN_OR_RETURN(const Registration kept, Registration::Create(*pool, *this));
  collectives_->OnClosing([kept] {});
  return absl::OkStatus();
}

}  // namespace gpumemd
