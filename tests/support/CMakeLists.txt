add_library(gpumemd_test_support STATIC test_daemon.cc)
target_link_libraries(gpumemd_test_support PUBLIC gpumemd_platform
  PRIVATE gpumemd_proto)
add_dependencies(gpumemd_test_support gpumemd gpumemctl)

if(GPUMEMD_HAS_CUDA)
  add_subdirectory(fake_driver)
  add_dependencies(gpumemd_test_support gpumemd_fake_cuda gpumemd_fake_nvml)
endif()
