#include "client/capi/registration.h"

#include <utility>

#include "client/capi/boundary.h"
#include "client/worker/collectives/collectives.h"

using gpumemd::Registration;
using gpumemd::capi::Guard;

int gpumemd_registration_create(gpumemd_pool* pool,
                                gpumemd_communicator* communicator,
                                int32_t symmetric,
                                gpumemd_communicator* agreement,
                                gpumemd_registration** registration) {
  return Guard([&]() -> absl::Status {
    REQUIRE(pool);
    REQUIRE(communicator);
    REQUIRE(registration);
    gpumemd::RegistrationOptions options{.symmetric = symmetric != 0};
    if (agreement != nullptr) options.agreement = agreement->communicator;
    ASSIGN_OR_RETURN(
        Registration created,
        Registration::Create(pool->pool, communicator->communicator, options));
    *registration = new gpumemd_registration{std::move(created)};
    return absl::OkStatus();
  });
}

int gpumemd_registration_may_use_nvls(gpumemd_communicator* communicator,
                                      int32_t* may_use) {
  return Guard([&] {
    REQUIRE(communicator);
    REQUIRE(may_use);
    *may_use = communicator->communicator.collectives().MayUseNvls() ? 1 : 0;
    return absl::OkStatus();
  });
}

int gpumemd_registration_end(gpumemd_registration* registration) {
  return Guard([&] {
    REQUIRE(registration);
    return registration->registration.End();
  });
}

void gpumemd_registration_release(gpumemd_registration* registration) {
  delete registration;
}

int gpumemd_registration_report(gpumemd_registration* registration,
                                gpumemd_report_callback callback,
                                void* context) {
  return Guard([&] {
    REQUIRE(callback);
    for (const gpumemd::BufferReport& buffer :
         registration != nullptr ? registration->registration.Report()
                                 : Registration::ReportAll()) {
      const gpumemd_buffer_report report = {buffer.pool.c_str(),
                                            buffer.data,
                                            buffer.bytes,
                                            static_cast<int32_t>(buffer.kind),
                                            static_cast<int32_t>(buffer.path),
                                            buffer.calls,
                                            buffer.calls_on_path,
                                            buffer.reason.c_str()};
      callback(&report, context);
    }
    return absl::OkStatus();
  });
}
