# gpumemd_sources(VARIABLE): the C++ and CUDA sources under the current folder.
# Those in a cuda/ folder, or named cuda_* or nccl_*, are built only with CUDA,
# and those of sparsity only with it.
function(gpumemd_sources variable)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS
    RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc *.cu)
  if(NOT GPUMEMD_HAS_CUDA)
    list(FILTER sources EXCLUDE REGEX "(^|/)(cuda[/_]|nccl_)")
  endif()
  if(NOT GPUMEMD_SPARSITY)
    list(FILTER sources EXCLUDE REGEX "(^|/)sparsity[/._]")
  endif()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
