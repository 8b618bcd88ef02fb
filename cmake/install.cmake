# What `cmake --install` gives. The tree may be moved afterwards.
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(berth PRIVATE LINKER:--version-script=${exports})
set_property(TARGET berth APPEND PROPERTY LINK_DEPENDS ${exports})

set(programs command)
if(TARGET berth-mpi)
  list(APPEND programs berth-mpi)
endif()

if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/wheel.cmake)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(FILES include/berth.h TYPE INCLUDE)
install(TARGETS berth EXPORT berth INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/berth)
install(EXPORT berth NAMESPACE berth:: FILE berth-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(berth-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/berth-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_pkgconfig
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/berth.pc.in berth.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/berth.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The command finds its MPI module beside itself, so bin gets only a link.
install(TARGETS ${programs} DESTINATION ${CMAKE_INSTALL_LIBEXECDIR}/berth)
file(RELATIVE_PATH command_from_bin
  ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBEXECDIR}/berth/berth)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/link)
file(CREATE_LINK ${command_from_bin} ${PROJECT_BINARY_DIR}/link/berth SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/link/berth TYPE BIN)
