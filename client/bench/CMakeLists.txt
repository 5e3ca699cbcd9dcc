# What `gpumemctl bench` and `gpumemctl selftest` run.
gpumemd_sources(sources)
add_executable(gpumemd-bench ${sources})
target_link_libraries(gpumemd-bench PRIVATE
  gpumemd::worker gpumemd_platform absl::str_format absl::strings)
if(GPUMEMD_HAS_CUDA)
  target_link_libraries(gpumemd-bench PRIVATE CUDA::cudart_static)
endif()
