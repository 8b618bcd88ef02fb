# The emulation switches between its threads in x86-64's assembly language.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  enable_language(CXX)
  add_subdirectory(emulation)
endif()
add_subdirectory(operations)
