gpumemd_test(memory_test
  SOURCES allocator_test.cc footprint_test.cc pool_test.cc protocol_test.cc
  LIBRARIES gpumemd_memory gpumemd_admin_proto gpumemd_test_support)

# The client that the Python tests drive.
add_executable(node_actor actor.cc)
target_link_libraries(node_actor PRIVATE gpumemd_memory gpumemd_platform)
add_dependencies(node_actor gpumemd_test_support)

# It needs the fake driver, so test_eight_gpus.py runs it.
if(TARGET gpumemd_fake_runtime)
  add_executable(sixth_gpu_test sixth_gpu_test.cc)
  target_link_libraries(sixth_gpu_test PRIVATE gpumemd_fake_runtime
    gpumemd_worker gpumemd_admin_proto gpumemd_test_support GTest::gmock
    GTest::gtest_main)
endif()

gpumemd_test(config_test SOURCES config_test.cc LIBRARIES gpumemd_config)

gpumemd_test(ledger_test
  SOURCES ledger_model_test.cc node_rig.cc record_room_test.cc store_fault_test.cc
  LIBRARIES gpumemd_node)

# sanitize.sh links these with libFuzzer. Any other build only compiles them.
foreach(fuzzer config_fuzz snapshot_fuzz wire_fuzz)
  if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    add_executable(${fuzzer} fuzz/${fuzzer}.cc)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${fuzzer} OBJECT fuzz/${fuzzer}.cc)
  endif()
  target_link_libraries(${fuzzer} PRIVATE gpumemd_node)
endforeach()
# The sanitizers' builds have no worker.
find_package(nlohmann_json CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
target_sources(snapshot_fuzz PRIVATE
  ${PROJECT_SOURCE_DIR}/client/worker/checkpoint/format.cc)
target_link_libraries(snapshot_fuzz PRIVATE
  gpumemd_memory nlohmann_json::nlohmann_json ZLIB::ZLIB)
