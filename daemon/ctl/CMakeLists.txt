# A daemon that takes over questions the old one with this, too.
add_library(gpumemd_admin_client STATIC admin_client.cc pulse.cc)
target_link_libraries(gpumemd_admin_client
  PUBLIC gpumemd_admin_proto gpumemd_words absl::synchronization)

add_executable(gpumemctl
  display.cc doctor.cc events.cc lifecycle.cc lookup.cc main.cc
  names.cc pools.cc quota.cc selftest.cc sleep.cc status.cc tables.cc
  vacate.cc)
target_link_libraries(gpumemctl PRIVATE gpumemd_admin_client CLI11::CLI11)
add_dependencies(gpumemctl gpumemd)
