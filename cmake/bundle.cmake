# Run at install by wheel.cmake. Copies what `library` and `command` load into `bundle`.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} EXECUTABLES ${command}
  RESOLVED_DEPENDENCIES_VAR needed
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+|cuda)\\.so")
file(MAKE_DIRECTORY ${bundle}/libraries ${bundle}/licenses)
foreach(path IN LISTS needed)
  get_filename_component(name ${path} NAME)
  configure_file(${path} ${bundle}/libraries/${name} COPYONLY)
endforeach()

# Their licences ask to travel with them. Only Debian's family says where those are.
find_program(dpkg_query dpkg-query)
if(NOT dpkg_query)
  message(WARNING "The wheel has libraries without their licences; add those before you pass it on")
  return()
endif()
foreach(path IN LISTS needed linked)
  get_filename_component(name ${path} NAME)
  execute_process(COMMAND ${dpkg_query} --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" owner "${owner}")
  if(EXISTS /usr/share/doc/${owner}/copyright)
    configure_file(/usr/share/doc/${owner}/copyright ${bundle}/licenses/${owner} COPYONLY)
  else()
    message(WARNING "The wheel has ${name} without its licence; add it before you pass the wheel on")
  endif()
endforeach()

# Those files only point to the full texts.
file(GLOB texts /usr/share/common-licenses/*)
foreach(path IN LISTS texts)
  get_filename_component(name ${path} NAME)
  configure_file(${path} ${bundle}/licenses/common-licenses/${name} COPYONLY)
endforeach()
