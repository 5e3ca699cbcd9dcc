# What `cmake --install` installs, in these components:
#
#   daemon       gpumemd and gpumemctl
#   runtime      libgpumemd, and the two programs that need it
#   development  headers, the kernels, the CMake package and gpumemd.pc
#   python       the Python package
#
# The programs find each other, so all four share a folder.

include(CMakePackageConfigHelpers)

if(SKBUILD)
  # In a wheel everything lies inside the package.
  set(CMAKE_INSTALL_BINDIR gpumemd/bin)
  set(CMAKE_INSTALL_LIBDIR gpumemd)
  set(GPUMEMD_INSTALL_PYTHONDIR .)
endif()
include(GNUInstallDirs)

install(TARGETS gpumemd gpumemctl COMPONENT daemon)
if(NOT GPUMEMD_WORKER)
  return()
endif()

file(RELATIVE_PATH bin_to_lib
  ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(TARGET gpumemd-bench gpumemd-snapshot APPEND PROPERTY
  INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS gpumemd-bench gpumemd-snapshot COMPONENT runtime)
install(TARGETS gpumemd_shared gpumemd_client EXPORT gpumemd-targets
  LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# CUTLASS's licence, with which each of its headers begins, goes with its code.
set(notice ${PROJECT_BINARY_DIR}/cutlass.txt)
file(REMOVE ${notice})
if(GPUMEMD_HAS_CUTLASS)
  file(READ ${GPUMEMD_CUTLASS_INCLUDE_DIR}/cutlass/cutlass.h header)
  string(FIND "${header}" "*/" end)
  string(SUBSTRING "${header}" 0 ${end} header)
  file(WRITE ${notice} "${header}*/\n")
  if(NOT SKBUILD)
    install(FILES ${notice} TYPE DOC COMPONENT runtime)
  endif()
endif()

install(DIRECTORY client/include/gpumemd TYPE INCLUDE COMPONENT development)
set(kernel_headers ${CMAKE_INSTALL_INCLUDEDIR}/gpumemd-kernels)
install(TARGETS gpumemd_kernels EXPORT gpumemd-kernels-targets
  ARCHIVE COMPONENT development INCLUDES DESTINATION ${kernel_headers})
install(DIRECTORY kernels DESTINATION ${kernel_headers} COMPONENT development
  FILES_MATCHING PATTERN *.h PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/gpumemd)
foreach(targets gpumemd-targets gpumemd-kernels-targets)
  install(EXPORT ${targets} NAMESPACE gpumemd:: DESTINATION ${package}
    COMPONENT development)
endforeach()
configure_package_config_file(cmake/gpumemd-config.cmake.in
  gpumemd-config.cmake INSTALL_DESTINATION ${package} NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(gpumemd-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/gpumemd-config.cmake
  ${PROJECT_BINARY_DIR}/gpumemd-config-version.cmake
  DESTINATION ${package} COMPONENT development)

# Its paths are relative to itself, so that --prefix and a move both work.
file(RELATIVE_PATH lib_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/gpumemd.pc.in gpumemd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/gpumemd.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)

if(NOT GPUMEMD_PYTHON)
  return()
endif()
if(NOT GPUMEMD_INSTALL_PYTHONDIR)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  set(GPUMEMD_INSTALL_PYTHONDIR
    lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages
    CACHE STRING "Where the Python package goes, below the prefix")
endif()
install(DIRECTORY client/python/gpumemd DESTINATION ${GPUMEMD_INSTALL_PYTHONDIR}
  COMPONENT python
  FILES_MATCHING PATTERN *.py PATTERN py.typed PATTERN __pycache__ EXCLUDE)
if(NOT SKBUILD)
  # The package loads the library that lies beside it.
  set(library libgpumemd.so.${PROJECT_VERSION_MAJOR})
  cmake_path(ABSOLUTE_PATH GPUMEMD_INSTALL_PYTHONDIR
    BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE site)
  file(RELATIVE_PATH target
    ${site}/gpumemd ${CMAKE_INSTALL_FULL_LIBDIR}/${library})
  file(CREATE_LINK ${target} ${PROJECT_BINARY_DIR}/${library} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/${library}
    DESTINATION ${GPUMEMD_INSTALL_PYTHONDIR}/gpumemd COMPONENT python)
endif()
