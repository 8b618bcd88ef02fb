pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# For the Python tests that step in between the ranks and their transport.
add_library(thread_transport SHARED stepped_clock.c ../../src/executor/thread_transport.c
                                    ../../src/base/error.c)
target_link_options(thread_transport PRIVATE
                    LINKER:--wrap=clock_gettime,--wrap=pthread_cond_timedwait)
target_include_directories(thread_transport PRIVATE ../../include ../../src)
target_link_libraries(thread_transport PRIVATE PkgConfig::LIBRARIES Threads::Threads m)
set_target_properties(thread_transport PROPERTIES C_VISIBILITY_PRESET default)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE core PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

foreach(name test_allocations test_faults)
  target_sources(${name} PRIVATE rig.c)
  target_link_options(${name} PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=aligned_alloc
    LINKER:--wrap=strdup,--wrap=mmap,--wrap=mprotect,--wrap=pread)
  # Under a sanitizer, ld takes a shared library's calloc for the wrapper, which then must be visible.
  set_target_properties(${name} PROPERTIES C_VISIBILITY_PRESET default)
endforeach()

add_executable(faulty_command ../../app/cli/main.c faulty_command.c)
target_link_libraries(faulty_command PRIVATE application core)
foreach(call open set_placement update_start update_write update_folder wake get_report)
  target_link_options(faulty_command PRIVATE LINKER:--wrap=berth_${call})
endforeach()

if(MPI_FOUND)
  file(GLOB mpi_sources ../../app/mpi/*.c)
  add_executable(mpi_audit mpi_audit.c ${mpi_sources} ../../src/base/error.c)
  target_include_directories(mpi_audit PRIVATE ../.. ../../include ../../src)
  target_link_libraries(mpi_audit PRIVATE PkgConfig::MPI PkgConfig::LIBRARIES Threads::Threads m)
endif()
