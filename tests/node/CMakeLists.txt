gpumemd_test(memory_test SOURCES pool_test.cc
  LIBRARIES gpumemd_memory gpumemd_test_support)

# The client that the Python tests drive.
add_executable(node_actor actor.cc)
target_link_libraries(node_actor PRIVATE gpumemd_memory gpumemd_platform)
add_dependencies(node_actor gpumemd_test_support)

gpumemd_test(config_test SOURCES config_test.cc LIBRARIES gpumemd_config)
