add_executable(gpumemctl admin_client.cc lifecycle.cc main.cc)
target_link_libraries(gpumemctl PRIVATE gpumemd_admin_proto CLI11::CLI11)
add_dependencies(gpumemctl gpumemd)
