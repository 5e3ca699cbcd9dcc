add_library(gpumemd_platform STATIC
  directory.cc driver_files.cc errors.cc files.cc host_device.cc nccl_library.cc
  process.cc shared_library.cc socket.cc text.cc)
target_link_libraries(gpumemd_platform PUBLIC
  absl::cord absl::status absl::statusor absl::str_format absl::strings
  absl::time Threads::Threads ${CMAKE_DL_LIBS})

if(GPUMEMD_HAS_CUDA)
  target_sources(gpumemd_platform PRIVATE
    cuda_driver.cc gpu_device.cc gpu_region.cc)
  target_link_libraries(gpumemd_platform PRIVATE gpumemd_cuda_headers)
else()
  target_sources(gpumemd_platform PRIVATE no_gpu_device.cc)
endif()
