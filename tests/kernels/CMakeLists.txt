# The kernels' conformance program. It needs none of Berth's libraries, so this folder also builds
# on its own with a cross compiler.
set(root ${CMAKE_CURRENT_LIST_DIR}/../..)
if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.18)
  project(conformance LANGUAGES C)
  include(${root}/cmake/flags.cmake)
  add_compile_options(${BERTH_FLAGS})
  include(${root}/cmake/kernels.cmake)
endif()

set(cpu ${root}/src/backend/cpu)
add_executable(conformance attention.c conformance.c fp4.c latent.c matrices.c matmul.c recurrent.c
  ${cpu}/codes.c ${cpu}/kernels.c ${cpu}/pack.c ${cpu}/reference.c ${cpu}/rounding.c
  ${root}/src/base/floats.c)
target_include_directories(conformance PRIVATE ${root}/include ${root}/src)
target_link_libraries(conformance PRIVATE kernels m)
add_test(NAME conformance COMMAND conformance)

# QEMU has neither AVX-512, VNNI nor AMX, so those sets also run over plain C that stands for their
# intrinsics.
if(TARGET avx512_kernels)
  add_library(emulated INTERFACE)
  set(plain -O0 -Wno-psabi -I${CMAKE_CURRENT_LIST_DIR}/emulated)
  add_kernel_set(emulated emulated_avx512 emulated_avx512 ${plain} -D__AVX512F__)
  add_kernel_set(emulated emulated_avx512_vnni emulated_avx512 ${plain} -D__AVX512F__ -D__AVX512VNNI__)
  add_kernel_set(emulated emulated_avx2_vnni avx2 ${plain} -D__AVX2__ -D__AVXVNNI__)
  add_kernel_set(emulated emulated_amx emulated_avx512 ${plain} -D__AVX512F__ -D__AVX512VNNI__ -DWITH_AMX)
  target_sources(emulated_amx_kernels PRIVATE emulated/tiles.c ${amx_sources})
  target_compile_definitions(conformance PRIVATE WITH_EMULATED_KERNELS)
  target_link_libraries(conformance PRIVATE emulated)
endif()
