#ifndef GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_PROCESS_H_
#define GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_PROCESS_H_

#include <cuda.h>

#include <string>

// What the fake libcuda knows of the process that has loaded it. An ordinal is
// that process's number for a GPU, and a `gpu` is the machine's.
namespace gpumemd::fake {

// Counts a call that can fail, and says whether it is the one that shall.
bool ShallFail();
CUresult Fallible(bool valid = true);
// As Fallible, for a call that needs a context.
CUresult InContext();
// As InContext; the stream must be a default one, or of the current context.
CUresult OnStream(CUstream stream);

int VisibleCount();
// -1 if the process has no such ordinal.
int GpuOf(int ordinal);
// -1 if the process does not see the GPU.
int OrdinalOf(int gpu);
// -1 if this thread has no context.
int CurrentOrdinal();
bool ArePeers(int gpu, int other);

// Opens a file of the machine with a shared lock, which follows the open file
// through sockets and mappings too.
int OpenLocked(const std::string& name, int flags = 0);

}  // namespace gpumemd::fake

#endif  // GPUMEMD_TESTS_SUPPORT_FAKE_DRIVER_PROCESS_H_
