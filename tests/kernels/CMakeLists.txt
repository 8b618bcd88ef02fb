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
add_executable(conformance conformance.c
  ${cpu}/codes.c ${cpu}/kernels.c ${cpu}/pack.c ${cpu}/reference.c ${root}/src/base/floats.c)
target_include_directories(conformance PRIVATE ${root}/include ${root}/src)
target_link_libraries(conformance PRIVATE kernels m)
add_test(NAME conformance COMMAND conformance)

# QEMU has no AVX-512, so its tile shapes also run over plain C that stands for four intrinsics.
if(TARGET avx512_kernels)
  get_target_property(tuned avx512_kernels SOURCES)
  add_library(emulated_kernels OBJECT ${tuned})
  target_include_directories(emulated_kernels PRIVATE emulated ${root}/include ${root}/src)
  target_compile_definitions(emulated_kernels PRIVATE __AVX512F__ avx512_kernels=emulated_kernels
    avx512_multiply=emulated_multiply avx512_attend=emulated_attend
    avx512_run_tile=emulated_run_tile)
  target_compile_options(emulated_kernels PRIVATE -O0 -Wno-psabi)
  target_compile_definitions(conformance PRIVATE WITH_EMULATED_KERNELS)
  target_link_libraries(conformance PRIVATE emulated_kernels)
endif()
