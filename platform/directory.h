#ifndef GPUMEMD_PLATFORM_DIRECTORY_H_
#define GPUMEMD_PLATFORM_DIRECTORY_H_

#include <string>

namespace gpumemd {

// What a daemon's directory holds. Append these to its path.
inline constexpr char kControlSocket[] = "/fd.sock";
inline constexpr char kClientSocket[] = "/client.sock";
inline constexpr char kAdminSocket[] = "/admin.sock";
inline constexpr char kKeeperSocket[] = "/keeper.sock";
inline constexpr char kKeeperLockFile[] = "/keeper.lock";
inline constexpr char kLockFile[] = "/daemon.lock";
inline constexpr char kLedgerFile[] = "/ledger.db";
inline constexpr char kLogFile[] = "/daemon.log";

// Where this user starts a daemon: `given`, else $GPUMEMD_DIR, else the node's
// directory for root and a private one for anyone else.
std::string DirectoryToServe(const std::string& given);

// Where this user finds a daemon: as above, but the node's where the user runs
// none.
std::string DirectoryToReach(const std::string& given);

// How the paths of the GPU driver's files begin: "/dev/nvidia", unless
// $GPUMEMD_DEVICE_DIR stands in for /dev.
std::string DriverFilePrefix();

}  // namespace gpumemd

#endif  // GPUMEMD_PLATFORM_DIRECTORY_H_
