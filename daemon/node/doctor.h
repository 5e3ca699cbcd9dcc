#ifndef GPUMEMD_DAEMON_NODE_DOCTOR_H_
#define GPUMEMD_DAEMON_NODE_DOCTOR_H_

#include "daemon/node/node.h"
#include "gpumemd/v1/admin_service.pb.h"

namespace gpumemd {

// Checks what the node needs. Drops the lock while it tries the devices.
v1::DiagnoseResponse Diagnose(Node& node, Node::Lock& lock);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_DOCTOR_H_
