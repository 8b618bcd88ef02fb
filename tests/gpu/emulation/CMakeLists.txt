# The library `emulated_gpu_kernels`. The project's flags are C's, so this folder sets its own.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

add_library(emulated_gpu_kernels STATIC kernels.cpp fibers.c instructions.c)
target_include_directories(emulated_gpu_kernels
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(emulated_gpu_kernels PUBLIC Threads::Threads m)
# The fibers are never sanitized: they are where the time goes, and they touch no kernel's memory
# that device.cuh has not.
set_source_files_properties(fibers.c instructions.c PROPERTIES
  COMPILE_OPTIONS "${BERTH_FLAGS};-O3;-fcf-protection=none")

set(flags -std=c++17 -O1 -fno-exceptions -fno-rtti -fno-strict-aliasing -ffp-contract=off
  -fvisibility=hidden -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(BERTH_WERROR)
  list(APPEND flags -Werror)
endif()
if(BERTH_SANITIZE)
  # A sanitizer doesn't know the fibers' stacks. Arrays on them have their bounds checked instead.
  list(APPEND flags -Og -g1 -fsanitize=${BERTH_SANITIZE} -fno-sanitize-recover=all
    --param=asan-stack=0 -fno-sanitize=null,pointer-overflow,object-size,vptr)
endif()
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
set_target_properties(emulated_gpu_kernels PROPERTIES LINKER_LANGUAGE C C_VISIBILITY_PRESET hidden)
