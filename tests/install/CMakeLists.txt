# The tests build these against an install. Here they get the project's warnings
# and its linter.
add_library(install_consumer OBJECT
  consumer/count.c consumer/count.cc consumer/kernels.cc)
target_link_libraries(install_consumer PRIVATE gpumemd::client gpumemd::kernels)
