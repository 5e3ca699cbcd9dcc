cmake_minimum_required(VERSION 3.25)
project(gpumemd VERSION 0.1.0 LANGUAGES C CXX)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Options)
include(Toolchain)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)

# Each layer adds itself where its CMakeLists.txt exists.
foreach(layer platform proto daemon kernels client examples bench)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${layer}/CMakeLists.txt)
    add_subdirectory(${layer})
  endif()
endforeach()

if(GPUMEMD_TESTS AND EXISTS ${PROJECT_SOURCE_DIR}/tests/CMakeLists.txt)
  enable_testing()
  add_subdirectory(tests)
endif()
