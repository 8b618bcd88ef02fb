# The library `matcher`: xgrammar, behind src/grammar/matcher.cpp. xgrammar is published only as a
# Python package, so its C++ is compiled here, into the build's folder xgrammar. Another build that
# is given that folder as BERTH_XGRAMMAR, a variable of CMake or of the environment, reuses it.
set(BERTH_XGRAMMAR "" CACHE PATH "The folder xgrammar of another build, to save compiling it")
if(NOT BERTH_XGRAMMAR)
  set(BERTH_XGRAMMAR "$ENV{BERTH_XGRAMMAR}")
endif()
set(pin ${CMAKE_CURRENT_LIST_DIR}/xgrammar.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pin})
file(READ ${pin} release)
string(REGEX REPLACE "^xgrammar==([0-9.]+).*" "xgrammar-\\1" release "${release}")

# Programs are still linked as C, by the compiler that knows their sanitizer or their coverage.
set(CMAKE_CXX_LINKER_PREFERENCE_PROPAGATES OFF)

# Berth's own flags are for C.
function(add_cxx_library name)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES COMPILE_OPTIONS "" CXX_STANDARD 17
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# Compiled one by one, its files would spend most of their time on the same headers and templates.
function(add_xgrammar_unit name optimization)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0.cc\"")
  list(JOIN ARGN "\n" text)
  file(CONFIGURE OUTPUT ${work}/${name}.cc CONTENT "${text}\n")
  set_source_files_properties(${work}/${name}.cc PROPERTIES
    COMPILE_OPTIONS "${optimization};-g0;-w" OBJECT_DEPENDS ${work}/fetched)
  target_sources(xgrammar PRIVATE ${work}/${name}.cc)
endfunction()

add_cxx_library(matcher src/grammar/matcher.cpp)
if(EXISTS "${BERTH_XGRAMMAR}/lib${release}.a")
  set(XGRAMMAR_FOLDER ${BERTH_XGRAMMAR})
  add_custom_target(xgrammar)
  target_link_libraries(matcher PRIVATE ${XGRAMMAR_FOLDER}/lib${release}.a)
else()
  set(XGRAMMAR_FOLDER ${PROJECT_BINARY_DIR}/xgrammar)
  set(work ${PROJECT_BINARY_DIR}/xgrammar-source)
  add_custom_command(OUTPUT ${work}/fetched
    COMMAND ${CMAKE_COMMAND} -Dwork=${work} -Dfolder=${XGRAMMAR_FOLDER} -Drelease=${release}
      -P ${CMAKE_CURRENT_LIST_DIR}/xgrammar_fetch.cmake
    DEPENDS ${pin} COMMENT "Downloading ${release}" VERBATIM)
  add_cxx_library(xgrammar ${work}/fetched)
  set_target_properties(xgrammar PROPERTIES OUTPUT_NAME ${release}
    ARCHIVE_OUTPUT_DIRECTORY ${XGRAMMAR_FOLDER} EXPORT_COMPILE_COMMANDS OFF)
  set(source ${work}/${release})
  target_include_directories(xgrammar PRIVATE ${source}/cpp ${source}/include
    ${source}/3rdparty/picojson ${source}/3rdparty/dlpack/include)
  target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1)

  # Only the first runs for every token, and only it repays the optimizer's time. Being first, it
  # also gives the linker its copies of the templates that all share.
  add_xgrammar_unit(matching -O1 earley_parser grammar_matcher grammar_compiler)
  add_xgrammar_unit(automata -O0 fsm fsm_builder grammar_functor grammar_builder grammar
    grammar_parser grammar_printer compiled_grammar tokenizer_info suffix_automata
    support/recursion_guard support/logging testing config)
  add_xgrammar_unit(converters -O0 json_schema_converter converter_ext/cohere
    converter_ext/deepseek converter_ext/gemma converter_ext/glm converter_ext/kimi_k3
    converter_ext/minimax converter_ext/qwen regex_converter)
  add_xgrammar_unit(formats -O0 structural_tag lark_converter converter_ext/minimax_m3)
  target_link_libraries(matcher PRIVATE xgrammar)
endif()

target_include_directories(matcher PRIVATE include src)
target_include_directories(matcher SYSTEM PRIVATE ${XGRAMMAR_FOLDER}/include)
target_compile_options(matcher PRIVATE -O1 -Wall -Wextra $<$<BOOL:${BERTH_WERROR}>:-Werror>)
# operator new and delete: see matcher.cpp.
target_link_options(matcher INTERFACE LINKER:--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm)
