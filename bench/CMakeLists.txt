add_subdirectory(node)

if(GPUMEMD_WORKER)
  add_executable(attach_bench attach_bench.cc)
  target_link_libraries(attach_bench PRIVATE gpumemd::client)
  add_executable(optimizer_bench optimizer_bench.cc)
  target_link_libraries(optimizer_bench PRIVATE gpumemd_worker gpumemd_platform)
endif()
