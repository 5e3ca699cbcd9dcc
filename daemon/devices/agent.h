#ifndef GPUMEMD_DAEMON_DEVICES_AGENT_H_
#define GPUMEMD_DAEMON_DEVICES_AGENT_H_

namespace gpumemd {

// The life of a child that calls the GPU driver for the daemon, on the one GPU
// that it sees. Returns when the daemon closes `socket`.
void RunAgent(int socket);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_DEVICES_AGENT_H_
