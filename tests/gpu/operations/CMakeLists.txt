add_library(gpu_cases OBJECT main.c trial.c weights.c products.c bounds.c attention.c rows.c
  draws.c plans.c)
target_link_libraries(gpu_cases PUBLIC core)

if(TARGET emulated_gpu_kernels)
  add_executable(gpu_operations_emulated card_emulated.c)
  target_link_libraries(gpu_operations_emulated PRIVATE gpu_cases core emulated_gpu_kernels)
  foreach(part weights linear experts attention rows draws plans)
    add_test(NAME gpu_${part} COMMAND gpu_operations_emulated ${part})
  endforeach()
endif()

if(GPU_FATBIN)
  set(CUDAToolkit_NVCC_EXECUTABLE ${BERTH_NVCC})
  find_package(CUDAToolkit REQUIRED)
  add_executable(gpu_operations card_cuda.c)
  target_compile_definitions(gpu_operations PRIVATE GPU_FATBIN="${GPU_FATBIN}")
  target_link_libraries(gpu_operations PRIVATE gpu_cases core CUDA::cudart_static)
  add_dependencies(gpu_operations gpu_fatbin)

  foreach(architecture ${GPU_ARCHITECTURES})
    add_test(NAME gpu_registers_${architecture} COMMAND ${CMAKE_COMMAND}
      -DLOG=${PROJECT_BINARY_DIR}/gpu/kernels.${architecture}.log
      -P ${CMAKE_CURRENT_LIST_DIR}/registers.cmake)
  endforeach()
endif()
