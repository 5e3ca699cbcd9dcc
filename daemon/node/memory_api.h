#ifndef GPUMEMD_DAEMON_NODE_MEMORY_API_H_
#define GPUMEMD_DAEMON_NODE_MEMORY_API_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/ledger/leases.h"
#include "daemon/node/clients.h"
#include "daemon/node/node.h"
#include "daemon/node/sleeper.h"
#include "gpumemd/v1/memory_service.pb.h"

// Calls X(Name) for each method of MemoryService.
#define GPUMEMD_MEMORY_METHODS(X) \
  X(OpenPool)                     \
  X(ClosePool)                    \
  X(ReadPool)                     \
  X(UnlinkPool)                   \
  X(KeepPool)                     \
  X(ListVisiblePools)             \
  X(CreateSegment)                \
  X(DeleteSegment)                \
  X(CreateTensors)                \
  X(PublishPool)                  \
  X(SuspendLease)                 \
  X(ResumeLease)                  \
  X(PostRequest)                  \
  X(ReadRequests)

namespace gpumemd {

// MemoryService, without its transport. Thread-safe.
class MemoryApi {
 public:
  MemoryApi(Node& node, Clients& clients, Sleeper& sleeper)
      : node_(node), clients_(clients), sleeper_(sleeper) {}

  // Answers any request of the service for the holder of `token`.
  template <typename Request, typename Response>
  absl::Status Call(const std::string& token, const Request& request,
                    Response& response) {
    Context context{.lock = node_.Acquire()};
    absl::Status status = Enter(token, context);
    if (!status.ok()) return status;
    status = Handle(context, request, response);
    --calls_[context.tenant];
    return status;
  }

 private:
  struct Context {
    Node::Lock lock;
    Id process = 0;
    std::string tenant;
  };

#define GPUMEMD_DECLARE(Name)                                             \
  absl::Status Handle(Context& context, const v1::Name##Request& request, \
                      v1::Name##Response& response);
  GPUMEMD_MEMORY_METHODS(GPUMEMD_DECLARE)
#undef GPUMEMD_DECLARE

  absl::Status Enter(const std::string& token, Context& context);
  // Takes the next step in moving a pool that is kElsewhere to `device`.
  absl::Status StepTowards(Node::Lock& lock, const std::string& device,
                           Opening opening);
  // Brings the pool along if the caller's user has left it in another tenant.
  absl::Status FollowUser(const ledger::Process& caller,
                          const v1::OpenPoolRequest& request);
  // What stands in the way of `opening`, which was not granted.
  v1::Obstacle Explain(const Opening& opening,
                       const v1::OpenPoolRequest& request);
  // Makes the segment once; returns its id.
  absl::StatusOr<Id> TrySegment(Context& context,
                                const v1::CreateSegmentRequest& request,
                                const std::shared_ptr<const Held>& deposit);
  // Waits until those holders of memory on `device` that are dying have gone.
  // Returns whether there were any.
  bool AwaitDying(Node::Lock& lock, const std::string& device);
  bool OwesConsent(Id process);
  v1::Contents Read(const Hold& hold, Id cursor);
  void AddFabricHandle(v1::Segment& segment);

  Node& node_;
  Clients& clients_;
  Sleeper& sleeper_;
  // Calls in progress, by tenant.
  std::map<std::string, uint64_t> calls_;
};

}  // namespace gpumemd

#endif  // GPUMEMD_DAEMON_NODE_MEMORY_API_H_
