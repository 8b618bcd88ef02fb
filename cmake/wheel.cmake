# The wheel's folder berth/_bundle: the library, its header, the command, and all that they load but
# libc and MPI.
set(bundle berth/_bundle)

# Python's process may hold other versions of these, so the library gets its own where it can.
set(linked)
foreach(name IN LISTS LIBRARIES_LIBRARIES)
  find_library(${name}_archive NAMES lib${name}.a ${name} HINTS ${LIBRARIES_LIBRARY_DIRS} REQUIRED)
  list(APPEND linked ${${name}_archive})
endforeach()
set_target_properties(PkgConfig::LIBRARIES PROPERTIES INTERFACE_LINK_LIBRARIES "${linked}")

# A wheel holds no links.
set_property(TARGET berth PROPERTY VERSION)
set_property(TARGET berth PROPERTY SOVERSION)

# Unlike RUNPATH, RPATH also serves the libraries' own libraries.
set_target_properties(berth command PROPERTIES INSTALL_RPATH $ORIGIN/libraries)
target_link_options(berth PRIVATE LINKER:--disable-new-dtags)
target_link_options(command PRIVATE LINKER:--disable-new-dtags)
install(TARGETS berth ${programs} DESTINATION ${bundle})
install(FILES include/berth.h DESTINATION ${bundle}) # the binding is made from it
install(DIRECTORY ${XGRAMMAR_FOLDER}/licenses/ DESTINATION ${bundle}/licenses/xgrammar)

install(CODE "
  set(bundle \"\${CMAKE_INSTALL_PREFIX}/${bundle}\")
  set(library \"$<TARGET_FILE:berth>\")
  set(command \"$<TARGET_FILE:command>\")
  set(linked \"${linked}\")")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/bundle.cmake)
