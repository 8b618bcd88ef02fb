# Where nvcc is found, the target `gpu_fatbin` makes the file GPU_FATBIN: the kernels, for each of
# GPU_ARCHITECTURES. What ptxas said of each is kept beside it, as kernels.ARCHITECTURE.log.
find_program(BERTH_NVCC nvcc PATHS /usr/local/cuda/bin DOC "NVIDIA's compiler, or OFF")
if(NOT BERTH_NVCC)
  return()
endif()
get_filename_component(nvcc_folder ${BERTH_NVCC} REALPATH)
get_filename_component(nvcc_folder ${nvcc_folder} DIRECTORY)
find_program(BERTH_FATBINARY fatbinary HINTS ${nvcc_folder} REQUIRED)

set(GPU_ARCHITECTURES 80 90a)
set(GPU_FATBIN ${PROJECT_BINARY_DIR}/gpu/kernels.fatbin)
set(BERTH_NVCC_FLAGS "" CACHE STRING "Further flags for nvcc")

# --fmad=false: as on the host, the compiler may not fuse a multiply and an add.
# 1675: the host's headers have pragmas for GCC.
separate_arguments(nvcc_flags UNIX_COMMAND "-std=c++17 --fmad=false -Xptxas=-v --diag-suppress=1675 ${BERTH_NVCC_FLAGS}")
if(BERTH_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
set(kernel_folder ${PROJECT_SOURCE_DIR}/src/backend/gpu/kernels)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${kernel_folder}/*.cu* ${kernel_folder}/../vendor/*.cuh)
file(GLOB kernel_headers ${kernel_folder}/jobs.h ${kernel_folder}/../vendor/warp.h
  ${PROJECT_SOURCE_DIR}/include/berth.h ${PROJECT_SOURCE_DIR}/src/backend/*.h
  ${PROJECT_SOURCE_DIR}/src/base/*.h)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/gpu)

foreach(architecture ${GPU_ARCHITECTURES})
  set(stem ${PROJECT_BINARY_DIR}/gpu/kernels.${architecture})
  add_custom_command(OUTPUT ${stem}.cubin ${stem}.log
    COMMAND sh -c [["$@" 2>"$0" || { cat "$0"; exit 1; }]] ${stem}.log
      ${BERTH_NVCC} -cubin -arch=sm_${architecture} ${nvcc_flags} -I${PROJECT_SOURCE_DIR}/include
      -I${PROJECT_SOURCE_DIR}/src ${kernel_folder}/kernels.cu -o ${stem}.cubin
    DEPENDS ${kernel_sources} ${kernel_headers}
    COMMENT "Building the GPU's kernels for sm_${architecture}" VERBATIM)
  list(APPEND cubins ${stem}.cubin)
  list(APPEND images --image3=kind=elf,sm=${architecture},file=${stem}.cubin)
endforeach()
add_custom_command(OUTPUT ${GPU_FATBIN}
  COMMAND ${BERTH_FATBINARY} -64 --create=${GPU_FATBIN} ${images} DEPENDS ${cubins} VERBATIM)
add_custom_target(gpu_fatbin ALL DEPENDS ${GPU_FATBIN})
