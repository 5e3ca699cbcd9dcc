add_executable(gpumemd-demo
  demo/cpu_model.cc demo/main.cc demo/supervisor.cc demo/text.cc
  demo/trainer.cc)
target_link_libraries(gpumemd-demo PRIVATE
  gpumemd::worker gpumemd_platform absl::str_format absl::strings)
set_source_files_properties(demo/cpu_model.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd")
add_dependencies(gpumemd-demo gpumemd gpumemctl)

if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd-demo PRIVATE demo/gpu_model.cu)
  set_source_files_properties(demo/gpu_model.cu PROPERTIES
    COMPILE_OPTIONS --extended-lambda)
  target_link_libraries(gpumemd-demo PRIVATE CUDA::cudart_static)
endif()
