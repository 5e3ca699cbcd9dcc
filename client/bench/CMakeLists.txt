# What `gpumemctl bench` and `gpumemctl selftest` run.
gpumemd_sources(sources)
add_executable(gpumemd-bench ${sources})
target_link_libraries(gpumemd-bench PRIVATE
  gpumemd::worker gpumemd_platform absl::str_format absl::strings
  protobuf::libprotobuf)
# Only for the numbers of its fields: the shared library has the classes.
add_dependencies(gpumemd-bench gpumemd_proto)
target_include_directories(gpumemd-bench SYSTEM PRIVATE
  ${PROJECT_BINARY_DIR}/generated)
if(GPUMEMD_HAS_CUDA)
  target_link_libraries(gpumemd-bench PRIVATE CUDA::cudart_static)
endif()
