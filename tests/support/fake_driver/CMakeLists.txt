# With this folder first in LD_LIBRARY_PATH, a process has fake GPUs.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/fake_driver)

add_library(gpumemd_fake_cuda MODULE cuda.cc memory.cc)
target_link_libraries(gpumemd_fake_cuda PRIVATE gpumemd_cuda_headers)
set_target_properties(gpumemd_fake_cuda PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1)

add_library(gpumemd_fake_nvml MODULE nvml.cc)
set_target_properties(gpumemd_fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1)
# NVML's handles are opaque: its caller and this fake each have their own type.
target_compile_options(gpumemd_fake_nvml PRIVATE
  $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)

# A program that links this before the worker runs resume on the fake GPUs.
if(GPUMEMD_WORKER)
  add_library(gpumemd_fake_runtime OBJECT runtime.cc)
  target_link_libraries(gpumemd_fake_runtime
    PUBLIC gpumemd_kernels gpumemd_platform)
  file(READ runtime.cc source)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS runtime.cc)
  string(REGEX MATCHALL "__wrap_[A-Za-z]+" wrapped "${source}")
  list(TRANSFORM wrapped REPLACE "__wrap_" "LINKER:--wrap=")
  target_link_options(gpumemd_fake_runtime INTERFACE ${wrapped})
endif()
