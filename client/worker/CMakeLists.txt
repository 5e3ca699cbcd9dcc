find_package(Gloo CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

add_library(gpumemd_worker STATIC
  backend/backend.cc
  backend/host_backend.cc
  collectives/communicator.cc
  collectives/gloo_collectives.cc
  optimizer/fused_adam.cc
  optimizer/step_plan.cc
  resume/job_pool.cc
  resume/layout.cc
  resume/manifest.cc
  resume/ranks.cc
  resume/record.cc
  resume/run.cc
  resume/transactor.cc)
target_link_libraries(gpumemd_worker
  PUBLIC gpumemd_memory gpumemd_kernels
  PRIVATE gpumemd_platform gloo ZLIB::ZLIB absl::str_format absl::time)
set_source_files_properties(collectives/gloo_collectives.cc PROPERTIES
  COMPILE_OPTIONS -fopenmp-simd)

if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_worker PRIVATE
    backend/cuda_backend.cc collectives/nccl_collectives.cc)
endif()
