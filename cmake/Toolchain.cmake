# Compiler settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# Installed files go on finding dependencies outside the system's folders.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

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
