# Reads what clang said of each kernel, in LOG. None may spill a register, or keep an array or a stack
# in memory. None may have shared memory beyond its launch's, which the emulation holds to 64 KiB.
file(READ ${LOG} said)
string(REGEX REPLACE " ?\\[-Rpass[^\n]*" "" said "${said}")
string(REPLACE "Function Name: " ";" kernels "${said}")
list(POP_FRONT kernels)
if(NOT kernels MATCHES "kernel_mfma_gemm_bf16")
  message(FATAL_ERROR "${LOG} says nothing of the kernels")
endif()
foreach(kernel ${kernels})
  foreach(promise "ScratchSize .bytes/lane.: 0" "Dynamic Stack: False" "VGPRs Spill: 0"
      "SGPRs Spill: 0" "LDS Size .bytes/block.: 0")
    if(NOT kernel MATCHES "${promise}\n")
      message(SEND_ERROR "It lacks \"${promise}\": ${kernel}")
    endif()
  endforeach()
endforeach()
