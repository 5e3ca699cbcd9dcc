find_package(OpenMP REQUIRED COMPONENTS CXX)

gpumemd_sources(sources)
list(REMOVE_ITEM sources matrix/cuda/hopper_product.cu)
add_library(gpumemd_kernels STATIC ${sources})
add_library(gpumemd::kernels ALIAS gpumemd_kernels)
set_target_properties(gpumemd_kernels PROPERTIES EXPORT_NAME kernels)
target_compile_features(gpumemd_kernels INTERFACE cxx_std_20)
target_compile_definitions(gpumemd_kernels INTERFACE
  $<INSTALL_INTERFACE:GPUMEMD_HAS_CUDA=$<BOOL:${GPUMEMD_HAS_CUDA}>>)
target_link_libraries(gpumemd_kernels
  PUBLIC absl::status absl::statusor
  PRIVATE OpenMP::OpenMP_CXX absl::strings)
# sqrtf vectorises only without errno. Without contraction, every vector width
# gives the same bits.
list(FILTER sources INCLUDE REGEX "(^|/)cpu/")
set_source_files_properties(${sources} PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno;-ffp-contract=off")

if(GPUMEMD_HAS_CUDA)
  # See MultiplyAdd.
  set_source_files_properties(cuda/cuda_kernels.cu cuda/quad_tile_loop.cu
    cuda/wide_tile_loop.cu PROPERTIES
    COMPILE_OPTIONS -fmad=false)
  # The static runtime loads the driver when first used, so one build runs with
  # or without a GPU.
  target_link_libraries(gpumemd_kernels
    PUBLIC $<BUILD_INTERFACE:gpumemd_cuda_headers>
    PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()

if(GPUMEMD_HAS_CUTLASS)
  # Its instructions exist in this one architecture only.
  add_library(gpumemd_hopper OBJECT matrix/cuda/hopper_product.cu)
  set_target_properties(gpumemd_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  # CUTLASS's assertions would make the tensor cores wait for each other.
  target_compile_definitions(gpumemd_hopper PRIVATE NDEBUG)
  target_compile_options(gpumemd_hopper PRIVATE
    --generate-code=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
  target_include_directories(gpumemd_hopper SYSTEM PRIVATE
    ${GPUMEMD_CUTLASS_INCLUDE_DIR})
  target_link_libraries(gpumemd_hopper PRIVATE gpumemd_cuda_headers)
  target_sources(gpumemd_kernels PRIVATE $<TARGET_OBJECTS:gpumemd_hopper>)
endif()
