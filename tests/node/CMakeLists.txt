gpumemd_test(memory_test SOURCES pool_test.cc
  LIBRARIES gpumemd_memory gpumemd_test_support)
