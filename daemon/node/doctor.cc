#include "daemon/node/doctor.h"

#include "platform/errors.h"

namespace gpumemd {

v1::DiagnoseResponse Diagnose(Node& node, Node::Lock& lock) {
  v1::DiagnoseResponse response;
  for (const auto& entry : node.backends()) {
    const absl::Status probe =
        Unlocked(lock, [&] { return entry.second->Probe().status(); });
    v1::DiagnoseResponse::Check& check = *response.add_checks();
    check.set_name("allocation on " + entry.first);
    check.set_verdict(probe.ok() ? v1::DiagnoseResponse::VERDICT_OK
                                 : v1::DiagnoseResponse::VERDICT_FAILED);
    check.set_finding(MessageOf(probe));
  }
  return response;
}

}  // namespace gpumemd
