add_subdirectory(ptx)

if(GPU_FATBIN)
  get_filename_component(GPU_BUILD ${GPU_FATBIN} DIRECTORY)
  add_subdirectory(driver)
  add_subdirectory(operations)
  add_subdirectory(runtime)
  # What `make gpu-check` runs.
  add_custom_target(gpu_checks)
  add_dependencies(gpu_checks berth command gpu_operations gpu_network bench_kernels)
endif()
