find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# gpumemd_test(NAME SOURCES file... LIBRARIES target...)
function(gpumemd_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE
    ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(support)
add_subdirectory(node)
if(GPUMEMD_WORKER)
  add_subdirectory(install)
  add_subdirectory(worker)
endif()
