find_package(Gloo CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(ZLIB REQUIRED)

gpumemd_proto_library(gpumemd_table_proto ROOT ${PROJECT_SOURCE_DIR}
  MESSAGES client/worker/state/table)

gpumemd_sources(sources)
add_library(gpumemd_worker STATIC ${sources})
target_link_libraries(gpumemd_worker
  PUBLIC gpumemd_memory gpumemd_kernels
  PRIVATE gpumemd_platform gpumemd_proto gpumemd_table_proto
    gloo OpenMP::OpenMP_CXX ZLIB::ZLIB absl::str_format
    absl::time nlohmann_json::nlohmann_json)
# It reproduces the roundings of release 0.1.0, so the compiler may fuse none.
set_source_files_properties(resume/v1/repair.cc PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-ffp-contract=off")
set_source_files_properties(optimizer/muon/cuda_matrix_math.cc PROPERTIES
  COMPILE_DEFINITIONS GPUMEMD_HAS_CUTLASS=$<BOOL:${GPUMEMD_HAS_CUTLASS}>)
