# The cases. Each program below adds a card for them to run on.
add_library(gpu_cases OBJECT main.c trial.c weights.c matmul.c bounds.c attention.c latent.c rows.c
  recurrent.c draws.c graphs.c dispatch.c)
target_link_libraries(gpu_cases PRIVATE core)
set(parts weights linear experts attention latent recurrent rows draws graphs dispatch)

# AMD's kernels are tested by the build that compiles them.
if(ROCM_BUILD AND NOT ROCM_BUILD STREQUAL BERTH_ROCM_BUILD)
  foreach(chip ${ROCM_CHIPS})
    add_test(NAME gpu_registers_${chip} COMMAND ${CMAKE_COMMAND} -DLOG=${ROCM_BUILD}/${chip}.log
      -P ${CMAKE_CURRENT_LIST_DIR}/amd_registers.cmake)
  endforeach()
  add_executable(gpu_operations_rocm card.c card_rocm.c)
  target_link_libraries(gpu_operations_rocm PRIVATE gpu_cases core)
  if(TARGET emulated_waves)
    add_executable(gpu_operations_emulated card_emulated.c)
    target_link_libraries(gpu_operations_emulated PRIVATE gpu_cases core emulated_waves)
    foreach(part ${parts})
      add_test(NAME gpu_${part}_waves COMMAND gpu_operations_emulated ${part})
    endforeach()
  endif()
endif()

if(NOT GPU_FATBIN)
  return()
endif()

# It takes whichever libcuda.so.1 the loader finds, which is never the toolkit's stub.
add_executable(gpu_operations card.c card_cuda.c)
target_compile_definitions(gpu_operations PRIVATE GPU_FATBIN="${GPU_FATBIN}")
target_link_libraries(gpu_operations PRIVATE gpu_cases core CUDA::cuda_driver)
set_target_properties(gpu_operations PROPERTIES SKIP_BUILD_RPATH ON)
add_dependencies(gpu_operations gpu_fatbin)

# One card for each PTX: Hopper's, and with 99 KiB of shared memory Ampere's and the portable one.
foreach(card h100 l40s rtx5090)
  foreach(part ${parts})
    add_test(NAME gpu_${part}_${card} COMMAND gpu_operations ${part})
    set_tests_properties(gpu_${part}_${card} PROPERTIES ENVIRONMENT
      "FAKE_GPUS=1;FAKE_CARD=${card};LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_cuda>")
    if(NOT card STREQUAL h100)
      set_tests_properties(gpu_${part}_${card} PROPERTIES LABELS slow)
    endif()
  endforeach()
endforeach()

# Only a card with more than 99 KiB and no wgmma has the longer ring of the mma.sync GEMM.
add_test(NAME gpu_linear_a100 COMMAND gpu_operations linear)
set_tests_properties(gpu_linear_a100 PROPERTIES LABELS slow ENVIRONMENT
  "FAKE_GPUS=1;FAKE_CARD=a100;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_cuda>")

foreach(chip ${GPU_CHIPS})
  add_test(NAME gpu_registers_${chip} COMMAND ${CMAKE_COMMAND} -DLOG=${GPU_BUILD}/sm_${chip}.log
    -P ${CMAKE_CURRENT_LIST_DIR}/registers.cmake)
endforeach()
