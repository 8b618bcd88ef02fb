# The GPU back end joins `core` where nvcc is found. Nothing of NVIDIA's is linked: the kernels are
# embedded, and the driver and NCCL are loaded at run time.
set(BERTH_FATBIN "" CACHE FILEPATH "The kernels of another build of these sources, to save compiling them")
if(EXISTS "${BERTH_FATBIN}")
  set(GPU_FATBIN ${BERTH_FATBIN})
  add_custom_target(gpu_fatbin)
else()
  include(${CMAKE_CURRENT_LIST_DIR}/gpu_kernels.cmake)
endif()
if(NOT GPU_FATBIN)
  message(STATUS "nvcc was not found, so this build runs on the CPU only")
  return()
endif()

find_package(CUDAToolkit REQUIRED)
set(gpu_folder ${PROJECT_SOURCE_DIR}/src/backend/gpu)
file(GLOB gpu_sources CONFIGURE_DEPENDS ${gpu_folder}/*.c ${gpu_folder}/vendor/*.c)
target_sources(core PRIVATE ${gpu_sources})
target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})
add_dependencies(core gpu_fatbin)

list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
set_source_files_properties(${gpu_sources} PROPERTIES COMPILE_OPTIONS "${cuda_headers}")
set_source_files_properties(${gpu_folder}/../backend.c PROPERTIES COMPILE_DEFINITIONS BERTH_HAVE_CUDA)
set_source_files_properties(${gpu_folder}/vendor/cuda_driver.c PROPERTIES
  COMPILE_DEFINITIONS GPU_FATBIN="${GPU_FATBIN}" OBJECT_DEPENDS ${GPU_FATBIN})
