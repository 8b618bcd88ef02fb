# For real GPUs.
add_executable(gpu_network network.c)
target_link_libraries(gpu_network PRIVATE core)

if(TARGET fake_nccl)
  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  add_executable(test_gpu_runtime test_runtime.c)
  target_include_directories(test_gpu_runtime PRIVATE ../../c)
  # The library finds the stand-ins by their names, because they are loaded already.
  target_link_options(test_gpu_runtime PRIVATE LINKER:--no-as-needed)
  target_link_libraries(test_gpu_runtime PRIVATE
    core fake_cuda fake_nccl PkgConfig::CMOCKA)
  add_test(NAME gpu_runtime COMMAND test_gpu_runtime)

  add_test(NAME gpu_network COMMAND gpu_network)
  set(stand_ins "$<TARGET_FILE_DIR:fake_cuda>:$<TARGET_FILE_DIR:fake_nccl>")
  # LeakSanitizer misjudges the extent of a loaded library's thread-local storage, and crashes.
  set_tests_properties(gpu_network PROPERTIES ENVIRONMENT
    "FAKE_GPUS=3;LD_LIBRARY_PATH=${stand_ins};ASAN_OPTIONS=intercept_tls_get_addr=0")
endif()

if(TARGET fake_rccl)
  add_executable(test_rocm_runtime test_runtime.c)
  target_compile_definitions(test_rocm_runtime PRIVATE ON_ROCM)
  target_include_directories(test_rocm_runtime PRIVATE ../../c)
  target_link_options(test_rocm_runtime PRIVATE LINKER:--no-as-needed)
  target_link_libraries(test_rocm_runtime PRIVATE
    core fake_cuda fake_amdhip64 fake_rccl PkgConfig::CMOCKA)
  add_test(NAME rocm_runtime COMMAND test_rocm_runtime)
endif()
