# The emulation switches between its threads in x86-64's assembly language.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  enable_language(CXX)
  add_subdirectory(emulation)
endif()
add_subdirectory(operations)

if(GPU_FATBIN)
  if(TARGET emulated_gpu_kernels)
    add_subdirectory(driver)
  endif()
  add_subdirectory(runtime)
  # What tools/gpu-check runs.
  add_custom_target(gpu_checks)
  add_dependencies(gpu_checks berth command threaded_ranks gpu_operations gpu_network)
endif()
