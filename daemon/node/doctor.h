#ifndef GPUMEMD_DAEMON_NODE_DOCTOR_H_
#define GPUMEMD_DAEMON_NODE_DOCTOR_H_

#include <string>

#include "daemon/node/node.h"
#include "gpumemd/v1/admin_service.pb.h"

namespace gpumemd {

// Checks what the node needs. Drops the lock while it tries the devices.
v1::DiagnoseResponse Diagnose(Node& node, Node::Lock& lock);

// Checks what a daemon would find that this user started in `directory`, with
// the default configuration. Changes nothing there.
v1::DiagnoseResponse DiagnoseWithoutDaemon(const std::string& directory);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_DOCTOR_H_
