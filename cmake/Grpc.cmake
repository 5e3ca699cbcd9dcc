# Defines gRPC::grpc++ and gRPC::grpc++_reflection.

find_package(gRPC 1.52 CONFIG QUIET GLOBAL)
if(gRPC_FOUND)
  gpumemd_report(gRPC ${gRPC_VERSION} ${gRPC_DIR})
  # gRPC's headers destroy an absl::Mutex. A current abseil that was built with
  # NDEBUG has the code for that only for callers that define it too.
  include(CheckCXXSourceCompiles)
  block()
    set(CMAKE_REQUIRED_LIBRARIES absl::synchronization)
    check_cxx_source_compiles([[
      #include "absl/synchronization/mutex.h"
      int main() { delete new absl::Mutex; }
    ]] GPUMEMD_ABSL_ALLOWS_ASSERTIONS)
  endblock()
  if(NOT GPUMEMD_ABSL_ALLOWS_ASSERTIONS)
    target_compile_definitions(gRPC::grpc++ INTERFACE NDEBUG)
  endif()
  return()
endif()

# The CMake package of Debian's gRPC 1.51 needs plugins for languages that we do
# not use. pkg-config is slow to walk abseil's graph, so it is asked once, where
# pkg_check_modules would ask many times.
find_package(PkgConfig REQUIRED)
execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --cflags --libs grpc++
  RESULT_VARIABLE failed OUTPUT_VARIABLE words ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "gRPC was not found. Install libgrpc++-dev, or put its "
    "prefix in CMAKE_PREFIX_PATH or PKG_CONFIG_PATH.")
endif()
separate_arguments(words UNIX_COMMAND "${words}")
add_library(gRPC::grpc++ INTERFACE IMPORTED GLOBAL)
foreach(word IN LISTS words)
  if(word MATCHES "^-I(.*)")
    target_include_directories(gRPC::grpc++ INTERFACE ${CMAKE_MATCH_1})
  elseif(word MATCHES "^-L(.*)")
    target_link_directories(gRPC::grpc++ INTERFACE ${CMAKE_MATCH_1})
  elseif(word MATCHES "^-D(.*)")
    target_compile_options(gRPC::grpc++ INTERFACE ${word})
  elseif(word MATCHES "^-l(.*)")
    target_link_libraries(gRPC::grpc++ INTERFACE ${CMAKE_MATCH_1})
  endif()
endforeach()
add_library(gRPC::grpc++_reflection INTERFACE IMPORTED GLOBAL)
target_link_libraries(gRPC::grpc++_reflection INTERFACE grpc++_reflection)
execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --modversion grpc++
  OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE)
gpumemd_report(gRPC ${version} pkg-config)
