if(NOT GPUMEMD_TESTS)
  return()
endif()

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/node/CMakeLists.txt)
  add_subdirectory(node)
endif()

if(GPUMEMD_WORKER)
  add_executable(attach_bench attach_bench.cc)
  target_link_libraries(attach_bench PRIVATE gpumemd::client)
endif()
