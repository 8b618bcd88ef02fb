# The library `kernels`: one body of tuned kernels, built once for each instruction set.
set(source_root ${CMAKE_CURRENT_LIST_DIR}/..)
file(GLOB tuned_sources CONFIGURE_DEPENDS ${source_root}/src/backend/cpu/tuned/*.c)
add_library(kernels INTERFACE)

function(add_kernel_set name)
  add_library(${name}_kernels STATIC ${tuned_sources})
  target_include_directories(${name}_kernels PRIVATE ${source_root}/include ${source_root}/src)
  target_compile_options(${name}_kernels PRIVATE ${ARGN})
  target_link_libraries(kernels INTERFACE ${name}_kernels)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx512 -mavx512f -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon)
endif()
