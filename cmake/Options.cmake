# What gets built. Each choice is printed with its reason.

include(Choices)

set(switch "ON|OFF|YES|NO|TRUE|FALSE|1|0")
set(count "AUTO|[1-9][0-9]*")
if(SKBUILD)
  set(python ON)
else()
  set(python OFF)
endif()
gpumemd_choice(GPUMEMD_CUDA STRING AUTO "AUTO|${switch}"
  "Build the GPU back end: ON, OFF or AUTO")
gpumemd_choice(GPUMEMD_WORKER BOOL ON ${switch}
  "Build the library, with the worker and the kernels: ON or OFF")
gpumemd_choice(GPUMEMD_SPARSITY BOOL ON ${switch}
  "Build 2:4 pruning, the channel search and the sparse product: ON or OFF")
gpumemd_choice(GPUMEMD_PYTHON BOOL ${python} ${switch}
  "Install the Python package: ON or OFF")
gpumemd_choice(GPUMEMD_TESTS BOOL OFF ${switch}
  "Build the tests and benchmarks: ON or OFF")
gpumemd_choice(GPUMEMD_JOBS STRING AUTO ${count}
  "The most compilers that run at once: a positive number, or AUTO")
gpumemd_choice(GPUMEMD_NVCC_THREADS STRING 1 "[1-9][0-9]*"
  "The architectures that one nvcc compiles at once: a positive number")

if(GPUMEMD_PYTHON AND NOT GPUMEMD_WORKER)
  message(FATAL_ERROR "The Python package needs the worker. Set "
    "GPUMEMD_WORKER=ON, or build the daemon alone with cmake and "
    "GPUMEMD_PYTHON=OFF.")
endif()
if(SKBUILD AND NOT GPUMEMD_PYTHON)
  message(FATAL_ERROR "A wheel needs the Python package. Unset GPUMEMD_PYTHON.")
endif()
if(GPUMEMD_SPARSITY AND NOT GPUMEMD_WORKER)
  set(GPUMEMD_SPARSITY OFF)
  set(GPUMEMD_SPARSITY_REASON "it needs the worker")
endif()

include(Cuda)
gpumemd_report_part(worker ${GPUMEMD_WORKER} "${GPUMEMD_WORKER_REASON}")
gpumemd_report_part(sparsity ${GPUMEMD_SPARSITY} "${GPUMEMD_SPARSITY_REASON}")
gpumemd_report_part(Python ${GPUMEMD_PYTHON} "${GPUMEMD_PYTHON_REASON}")
gpumemd_report_part(tests ${GPUMEMD_TESTS} "${GPUMEMD_TESTS_REASON}")

if(NOT GPUMEMD_JOBS MATCHES "^[0-9]")
  gpumemd_report("parallel jobs" "left to the build tool"
    "${GPUMEMD_JOBS_REASON}")
elseif(CMAKE_GENERATOR MATCHES "Ninja")
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS gpumemd=${GPUMEMD_JOBS})
  set(CMAKE_JOB_POOL_COMPILE gpumemd)
  set(CMAKE_JOB_POOL_LINK gpumemd)
  gpumemd_report("parallel jobs" ${GPUMEMD_JOBS} "${GPUMEMD_JOBS_REASON}")
else()
  gpumemd_report("parallel jobs" "left to the build tool"
    "GPUMEMD_JOBS needs -G Ninja; use cmake --build -j ${GPUMEMD_JOBS}")
endif()
