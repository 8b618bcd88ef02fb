# The library `emulated_waves`. It is never sanitized, since a sanitizer would not know the fibers'
# stacks. A build that takes another's kernels takes this too.
set(library ${ROCM_BUILD}/libemulated_waves.so)
if(NOT ROCM_BUILD STREQUAL BERTH_ROCM_BUILD)
  add_library(lanes OBJECT lanes.c)
  target_include_directories(lanes PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(lanes PRIVATE -O3 -march=native -fcf-protection=none -fno-sanitize=all)
  set_target_properties(lanes PROPERTIES C_VISIBILITY_PRESET default)
  add_custom_command(OUTPUT kernels.o
    COMMAND ${BERTH_AMD_CLANG} ${ROCM_FLAGS} -O1 -march=native -fPIC -Wno-pass-failed
      -Wno-unknown-pragmas -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cpp -o kernels.o
    DEPENDS kernels.cpp lanes.h waves.h ${ROCM_SOURCES}
    COMMENT "Compiling AMD's kernels for the host" VERBATIM)
  add_custom_command(OUTPUT ${library}
    COMMAND ${CMAKE_C_COMPILER} -shared -pthread -Wl,-Bsymbolic,--no-undefined,-soname,libemulated_waves.so
      kernels.o $<TARGET_OBJECTS:lanes> -lm -o ${library}
    DEPENDS kernels.o lanes $<TARGET_OBJECTS:lanes> VERBATIM)

  add_executable(waves_faults faults.c)
  target_link_libraries(waves_faults PRIVATE lanes Threads::Threads m)
  function(add_fault kernel complaint)
    add_test(NAME waves_${kernel} COMMAND waves_faults ${kernel})
    set_tests_properties(waves_${kernel} PROPERTIES PASS_REGULAR_EXPRESSION "${kernel}, .*${complaint}")
  endfunction()
  add_fault(split_warp "lanes of a warp have parted")
  add_fault(split_wave "halves of a wave have parted")
  add_fault(split_block "a barrier that others never reach")
  add_fault(stray_write "past its shared memory")
  add_fault(small_block "would refuse this grid")
endif()
add_custom_target(emulation DEPENDS ${library})

add_library(emulated_waves SHARED IMPORTED GLOBAL)
set_target_properties(emulated_waves PROPERTIES IMPORTED_LOCATION ${library}
  INTERFACE_INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR})
add_dependencies(emulated_waves emulation)
