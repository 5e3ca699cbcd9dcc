find_package(PkgConfig REQUIRED)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(TOML REQUIRED IMPORTED_TARGET tomlplusplus)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-pull)
find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(SQLite3 REQUIRED)
# Its name in a current CMake.
if(NOT TARGET SQLite3::SQLite3)
  add_library(SQLite3::SQLite3 ALIAS SQLite::SQLite3)
endif()
find_package(spdlog CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

add_compile_definitions(GPUMEMD_VERSION="${PROJECT_VERSION}")

gpumemd_proto_library(gpumemd_daemon_proto ROOT ${PROJECT_SOURCE_DIR}
  MESSAGES daemon/devices/agent daemon/ledger/records daemon/store/keeper)
target_link_libraries(gpumemd_daemon_proto PUBLIC gpumemd_admin_proto)

gpumemd_proto_library(gpumemd_service_proto ROOT ${PROJECT_SOURCE_DIR}/proto
  MESSAGES grpc/health/v1/health
  SERVICES gpumemd/v1/admin_service gpumemd/v1/memory_service)
target_link_libraries(gpumemd_service_proto
  PUBLIC gpumemd_admin_proto gRPC::grpc++)

# What gpumemctl shares with the daemon.
add_library(gpumemd_words STATIC
  ledger/job_pools.cc ledger/names.cc own_files.cc quantities.cc
  store/keeper_address.cc)
target_link_libraries(gpumemd_words PUBLIC gpumemd_platform gpumemd_proto)

add_library(gpumemd_config STATIC config_file.cc config_value.cc)
target_link_libraries(gpumemd_config PUBLIC gpumemd_words
  PRIVATE PkgConfig::TOML)

# Everything but the sockets.
add_library(gpumemd_node STATIC
  event_loop.cc log.cc
  devices/agent.cc devices/agent_process.cc devices/fault_watch.cc
  devices/gpu_backend.cc devices/gpu_survey.cc devices/host_backend.cc
  devices/nvml.cc
  ledger/cache.cc ledger/contents.cc ledger/leases.cc ledger/ledger.cc
  ledger/moved_users.cc ledger/orphans.cc ledger/pools.cc ledger/quota.cc
  ledger/salvage.cc ledger/sleep.cc
  node/admin_api.cc node/admin_api_pools.cc node/clients.cc node/doctor.cc
  node/doctor_gpus.cc node/doctor_host.cc node/fault_marker.cc
  node/gpu_finder.cc
  node/event_log.cc node/eviction.cc node/janitor.cc node/job_progress.cc
  node/leftovers.cc
  node/logout.cc node/memory_api.cc node/memory_api_requests.cc node/node.cc
  node/paging.cc node/sleeper.cc node/stranded.cc node/vault.cc
  store/journal.cc store/keeper.cc store/keeper_link.cc store/keeper_store.cc
  store/ledger_file.cc store/record_store.cc store/systemd_store.cc)
target_link_libraries(gpumemd_node PUBLIC gpumemd_daemon_proto gpumemd_config
  ZLIB::ZLIB
  PRIVATE PkgConfig::SYSTEMD SQLite3::SQLite3 spdlog::spdlog)

add_executable(gpumemd
  home.cc main.cc predecessor.cc serve.cc standalone_keeper.cc
  service/control_session.cc service/error_queue_guard.cc
  service/front_door.cc service/grpc_server.cc service/metrics_server.cc
  service/outbox.cc service/snapshot_call.cc
  service/tcp_listeners.cc service/tls_files.cc)
target_link_libraries(gpumemd PRIVATE gpumemd_node gpumemd_service_proto
  gpumemd_admin_client gRPC::grpc++_reflection CLI11::CLI11 OpenSSL::SSL
  PkgConfig::PROMETHEUS PkgConfig::SYSTEMD)

add_subdirectory(ctl)
