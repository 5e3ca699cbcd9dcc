# A project of a user's, which test_cmake_package.py builds outside the tree.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C CXX)

find_package(gpumemd 0.1 REQUIRED COMPONENTS kernels)

add_executable(count_cc count.cc)
target_link_libraries(count_cc PRIVATE gpumemd::client)

add_executable(count_c count.c)
target_link_libraries(count_c PRIVATE gpumemd::worker)

add_executable(kernels kernels.cc)
target_link_libraries(kernels PRIVATE gpumemd::kernels)
