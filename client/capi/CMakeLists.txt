find_path(GPUMEMD_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

# The one library that users link: the C++ API and the C ABI.
gpumemd_sources(sources)
add_library(gpumemd_shared SHARED ${sources})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(gpumemd_shared PROPERTIES
  OUTPUT_NAME gpumemd
  EXPORT_NAME worker
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${exports}
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,gpumemd_worker,gpumemd_memory")
target_compile_definitions(gpumemd_shared PRIVATE
  GPUMEMD_LIBRARY_VERSION="${PROJECT_VERSION}")
target_include_directories(gpumemd_shared
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>
  PRIVATE ${GPUMEMD_DLPACK_INCLUDE_DIR})
target_compile_features(gpumemd_shared INTERFACE cxx_std_20)
target_link_libraries(gpumemd_shared
  PUBLIC absl::status absl::statusor absl::time
  PRIVATE gpumemd_worker gpumemd_memory)
# Never unloaded, since its fork handler and gRPC's threads outlive any handle.
target_link_options(gpumemd_shared PRIVATE
  LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:-z,nodelete)

add_library(gpumemd::worker ALIAS gpumemd_shared)

add_library(gpumemd_client INTERFACE)
target_link_libraries(gpumemd_client INTERFACE gpumemd_shared)
set_target_properties(gpumemd_client PROPERTIES EXPORT_NAME client)
add_library(gpumemd::client ALIAS gpumemd_client)
