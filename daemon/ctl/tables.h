#ifndef GPUMEMD_DAEMON_CTL_TABLES_H_
#define GPUMEMD_DAEMON_CTL_TABLES_H_

#include <span>
#include <string>

#include "gpumemd/v1/admin_service.pb.h"

// The API's resources as tables for people.
namespace gpumemd {

std::string DeviceTable(const v1::ListDevicesResponse& devices);
std::string TenantTable(const v1::ListTenantsResponse& tenants);
// With their holders, and a line for each that is suspect.
std::string PoolTable(std::span<const v1::Pool* const> pools);
// The `most` processes that hold the most of `pools`; empty if none holds any.
std::string ProcessTable(const v1::ListPoolsResponse& pools, size_t most);
std::string TensorTable(const v1::ListTensorsResponse& tensors);

// Lines that say whether the daemon awaits GPUs, and which it leaves out.
std::string GpuTroubles(const v1::Node& node);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_CTL_TABLES_H_
