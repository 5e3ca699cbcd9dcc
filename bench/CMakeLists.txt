add_subdirectory(node)

if(GPUMEMD_WORKER)
  add_executable(attach_bench attach_bench.cc)
  target_link_libraries(attach_bench PRIVATE gpumemd::client)
endif()
