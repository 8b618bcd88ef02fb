# It takes whichever libcuda.so.1 the loader finds, which is never the toolkit's stub.
add_executable(gpu_operations main.c card.c trial.c weights.c matmul.c bounds.c attention.c latent.c rows.c
  recurrent.c draws.c graphs.c dispatch.c)
target_compile_definitions(gpu_operations PRIVATE GPU_FATBIN="${GPU_FATBIN}")
target_link_libraries(gpu_operations PRIVATE core CUDA::cuda_driver)
set_target_properties(gpu_operations PROPERTIES SKIP_BUILD_RPATH ON)
add_dependencies(gpu_operations gpu_fatbin)

# One card for each PTX: Hopper's, and with 99 KiB of shared memory Ampere's and the portable one.
foreach(card h100 l40s rtx5090)
  foreach(part weights linear experts attention latent recurrent rows draws graphs dispatch)
    add_test(NAME gpu_${part}_${card} COMMAND gpu_operations ${part})
    set_tests_properties(gpu_${part}_${card} PROPERTIES ENVIRONMENT
      "FAKE_GPUS=1;FAKE_CARD=${card};LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_cuda>")
    if(NOT card STREQUAL h100)
      set_tests_properties(gpu_${part}_${card} PROPERTIES LABELS slow)
    endif()
  endforeach()
endforeach()

foreach(chip ${GPU_CHIPS})
  add_test(NAME gpu_registers_${chip} COMMAND ${CMAKE_COMMAND} -DLOG=${GPU_BUILD}/sm_${chip}.log
    -P ${CMAKE_CURRENT_LIST_DIR}/registers.cmake)
endforeach()
