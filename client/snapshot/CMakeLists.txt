# What `gpumemctl snapshot`, `restore` and `load` run, and the daemon's
# SnapshotPool.
find_package(CLI11 CONFIG REQUIRED)
add_executable(gpumemd-snapshot identity.cc main.cc)
target_link_libraries(gpumemd-snapshot PRIVATE
  gpumemd::worker gpumemd_platform CLI11::CLI11 absl::str_format absl::strings)
