# What `gpumemctl bench` runs.
add_executable(gpumemd-bench buffer.cc main.cc ranks.cc report.cc sweep.cc)
target_link_libraries(gpumemd-bench PRIVATE
  gpumemd::worker gpumemd_platform absl::str_format absl::strings)
if(GPUMEMD_HAS_CUDA)
  target_link_libraries(gpumemd-bench PRIVATE CUDA::cudart_static)
endif()
