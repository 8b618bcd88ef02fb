# Reads what ptxas said, in LOG. No function may spill a register, none but the few that do little
# of a step's work may keep an array in memory, and the wide instruction must stay asynchronous.
file(READ ${LOG} said)
string(REGEX MATCHALL "properties for [^\n]+\n[^\n]+" functions "${said}")
if(NOT functions MATCHES "kernel_wide_bf16")
  message(FATAL_ERROR "${LOG} says nothing of the kernels")
endif()
foreach(function ${functions})
  if(NOT function MATCHES " 0 bytes spill stores, 0 bytes spill loads" OR
     NOT function MATCHES " 0 bytes stack frame|kernel_embed")
    message(SEND_ERROR "${function}")
  endif()
endforeach()
if(said MATCHES "Performance Loss[^\n]*")
  message(SEND_ERROR "${CMAKE_MATCH_0}")
endif()
