# Compiler settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Without a build type: optimised, with assertions and no debug information.
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wno-missing-field-initializers>")
add_compile_definitions(GPUMEMD_HAS_CUDA=$<BOOL:${GPUMEMD_HAS_CUDA}>)

# Private headers are included by their path from the root, public ones as
# "gpumemd/NAME.h".
include_directories(${PROJECT_SOURCE_DIR})

find_program(GPUMEMD_CCACHE ccache)
if(GPUMEMD_CCACHE)
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${GPUMEMD_CCACHE})
  endforeach()
endif()

if(GPUMEMD_HAS_CUDA)
  # cuda.h and nccl.h, without their libraries, which are loaded at run time.
  add_library(gpumemd_cuda_headers INTERFACE)
  target_include_directories(gpumemd_cuda_headers SYSTEM INTERFACE
    ${CUDAToolkit_INCLUDE_DIRS} ${GPUMEMD_NCCL_INCLUDE_DIR})
endif()

if(GPUMEMD_HAS_CUDA AND GPUMEMD_WORKER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # Debian 12's CMake does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  message(STATUS "gpumemd: GPU architectures ${CMAKE_CUDA_ARCHITECTURES}")
endif()
