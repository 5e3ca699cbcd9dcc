find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
include(Grpc)
find_program(GPUMEMD_PROTOC protoc REQUIRED)
find_program(GPUMEMD_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# gpumemd_proto_library(NAME ROOT folder [MESSAGES stem...] [SERVICES stem...])
# Generated headers are included by their path below ROOT.
function(gpumemd_proto_library name)
  cmake_parse_arguments(arg "" "ROOT" "MESSAGES;SERVICES" ${ARGN})
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  add_library(${name} STATIC)
  foreach(kind MESSAGES SERVICES)
    if(kind STREQUAL "MESSAGES")
      set(suffix pb)
      set(flags --cpp_out=${out})
    else()
      set(suffix grpc.pb)
      set(flags --grpc_out=${out}
        --plugin=protoc-gen-grpc=${GPUMEMD_GRPC_PLUGIN})
    endif()
    foreach(stem ${arg_${kind}})
      add_custom_command(
        OUTPUT ${out}/${stem}.${suffix}.cc ${out}/${stem}.${suffix}.h
        COMMAND ${GPUMEMD_PROTOC} -I${PROJECT_SOURCE_DIR}/proto -I${arg_ROOT}
          ${flags} ${arg_ROOT}/${stem}.proto
        DEPENDS ${arg_ROOT}/${stem}.proto)
      target_sources(${name} PRIVATE ${out}/${stem}.${suffix}.cc)
    endforeach()
  endforeach()
  target_include_directories(${name} SYSTEM PUBLIC ${out})
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
endfunction()
set_target_properties(protobuf::libprotobuf PROPERTIES IMPORTED_GLOBAL TRUE)

# What the client library needs of the wire.
gpumemd_proto_library(gpumemd_proto ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  MESSAGES gpumemd/v1/control gpumemd/v1/memory_service gpumemd/v1/resources
    google/rpc/error_model)
target_sources(gpumemd_proto PRIVATE rpc_channel.cc validation.cc)
target_link_libraries(gpumemd_proto PUBLIC gpumemd_platform
  PRIVATE gRPC::grpc++)

gpumemd_proto_library(gpumemd_admin_proto ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  MESSAGES gpumemd/v1/admin_service)
target_link_libraries(gpumemd_admin_proto PUBLIC gpumemd_proto)
