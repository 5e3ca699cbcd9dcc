add_executable(gpumemctl
  admin_client.cc display.cc doctor.cc events.cc lifecycle.cc lookup.cc main.cc
  names.cc pools.cc pulse.cc quota.cc selftest.cc sleep.cc status.cc tables.cc
  vacate.cc)
target_link_libraries(gpumemctl
  PRIVATE gpumemd_admin_proto gpumemd_words absl::synchronization
  CLI11::CLI11)
add_dependencies(gpumemctl gpumemd)
