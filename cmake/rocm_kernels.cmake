# Where clang 19 and its linker are found, the target `rocm_kernels` makes a code object for each of
# ROCM_CHIPS: ${ROCM_BUILD}/CHIP.hsaco. Beside it stays what the compiler said of its kernels'
# registers, in CHIP.log. Nothing of ROCm's is needed.
set(ROCM_CHIPS gfx90a gfx942)
set(BERTH_ROCM_BUILD "" CACHE PATH "The rocm folder of another build of these sources, to save compiling them")
if(EXISTS "${BERTH_ROCM_BUILD}/gfx942.hsaco")
  set(ROCM_BUILD ${BERTH_ROCM_BUILD})
  add_custom_target(rocm_kernels)
  return()
endif()

find_program(BERTH_AMD_CLANG clang-19 DOC "The compiler for AMD's GPUs, or OFF")
find_program(BERTH_AMD_LLD ld.lld-19 DOC "The linker that it calls")
if(NOT BERTH_AMD_CLANG OR NOT BERTH_AMD_LLD)
  message(STATUS "clang-19 or lld-19 was not found, so this build has no kernels for AMD's GPUs")
  return()
endif()
set(ROCM_BUILD ${PROJECT_BINARY_DIR}/rocm)
file(MAKE_DIRECTORY ${ROCM_BUILD})

# These two serve the tests' emulation too.
set(gpu_folder ${PROJECT_SOURCE_DIR}/src/backend/gpu)
file(GLOB ROCM_SOURCES CONFIGURE_DEPENDS ${gpu_folder}/kernels/*.cuh ${gpu_folder}/kernels/amd/*
  ${gpu_folder}/kernels/jobs.h ${gpu_folder}/vendor/wa*.h ${gpu_folder}/vendor/amd/*.cuh
  ${gpu_folder}/vendor/amd/libc/* ${PROJECT_SOURCE_DIR}/include/berth.h
  ${PROJECT_SOURCE_DIR}/src/backend/*.h ${PROJECT_SOURCE_DIR}/src/base/*.h)
# -ffp-contract=off: as on the host, the compiler may not fuse a multiply and an add.
set(ROCM_FLAGS -std=c++17 -ffreestanding -nostdlibinc -fno-exceptions -fno-rtti
  -fno-strict-aliasing -ffp-contract=off -Wall -Wno-cuda-compat -I${gpu_folder}/vendor/amd/libc
  -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
if(BERTH_WERROR)
  list(APPEND ROCM_FLAGS -Werror)
endif()

# Two flags keep scalar registers from spilling. Machine LICM would hoist too much out of attention's
# loops, and without flat scratch gfx90a sets four aside for a stack that no kernel has.
foreach(chip ${ROCM_CHIPS})
  set(stem ${ROCM_BUILD}/${chip})
  add_custom_command(OUTPUT ${stem}.hsaco ${stem}.log
    COMMAND sh -c [["$@" 2>"$0" || { grep -v 'remark:' "$0"; exit 1; }]] ${stem}.log
      ${BERTH_AMD_CLANG} -x hip --offload-arch=${chip} --offload-device-only --no-gpu-bundle-output
      -nogpuinc -nogpulib -mcode-object-version=5 -fuse-cuid=none -O2 ${ROCM_FLAGS}
      -mllvm -disable-machine-licm -Xclang -target-feature -Xclang +enable-flat-scratch
      -Rpass-analysis=kernel-resource-usage -fno-caret-diagnostics
      -c ${gpu_folder}/kernels/amd/kernels.cu -o ${stem}.hsaco
    DEPENDS ${ROCM_SOURCES} COMMENT "Compiling the GPU's kernels for ${chip}" VERBATIM)
  list(APPEND code_objects ${stem}.hsaco)
endforeach()
add_custom_target(rocm_kernels ALL DEPENDS ${code_objects})
