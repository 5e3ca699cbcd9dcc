gpumemd_sources(sources)
gpumemd_test(worker_test
  SOURCES ${sources}
  LIBRARIES gpumemd_worker gpumemd_test_support)

add_executable(c_program c_program.c)
target_link_libraries(c_program PRIVATE gpumemd::worker)
