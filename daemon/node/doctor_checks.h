#ifndef GPUMEMD_DAEMON_NODE_DOCTOR_CHECKS_H_
#define GPUMEMD_DAEMON_NODE_DOCTOR_CHECKS_H_

#include <span>
#include <string>

#include "daemon/config.h"
#include "daemon/devices/backend.h"
#include "gpumemd/v1/admin_service.pb.h"

// The doctor's checks, which need no node. They may be slow.
namespace gpumemd {

// Whatever is not well comes with a remedy.
class Findings {
 public:
  void Ok(const std::string& check, const std::string& finding) {
    Add(v1::DiagnoseResponse::VERDICT_OK, check, finding, "");
  }
  void Warn(const std::string& check, const std::string& finding,
            const std::string& remedy) {
    Add(v1::DiagnoseResponse::VERDICT_WARNING, check, finding, remedy);
  }
  void Fail(const std::string& check, const std::string& finding,
            const std::string& remedy) {
    Add(v1::DiagnoseResponse::VERDICT_FAILED, check, finding, remedy);
  }

  const v1::DiagnoseResponse& response() const { return response_; }

 private:
  void Add(v1::DiagnoseResponse::Verdict verdict, const std::string& check,
           const std::string& finding, const std::string& remedy);

  v1::DiagnoseResponse response_;
};

// Where no GPU is served.
void ExplainNoGpu(const MissingGpus& missing, Findings& findings);
void ExplainUnserved(const MissingGpus& missing, Findings& findings);
// Allocates on each. They must be in service.
void CheckGpus(std::span<Backend* const> gpus, Findings& findings);

void CheckHostMemory(Backend& host, uint64_t budget, Findings& findings);
void CheckLimits(uint64_t segments, uint64_t segment_limit, Findings& findings);
void CheckPermissions(const std::string& directory, const Config& config,
                      Findings& findings);

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_DOCTOR_CHECKS_H_
