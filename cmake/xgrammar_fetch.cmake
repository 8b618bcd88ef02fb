# Run by the build. Has pip download xgrammar's source package into `work`, checked against the hash
# in xgrammar.txt, and unpacks it there. Its headers and licences also go to `folder`.

# While pip builds Berth's wheel, these hide all packages but the build's own.
unset(ENV{PYTHONPATH})
unset(ENV{PYTHONNOUSERSITE})

function(run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Can't get xgrammar's sources, which takes python3 with venv, and PyPI. "
      "Without a network, set BERTH_XGRAMMAR to the folder xgrammar of another build.")
  endif()
endfunction()

run(python3 -m venv --clear ${work}/pip)
run(${work}/pip/bin/python -m pip download --quiet --no-deps --no-binary xgrammar --require-hashes
  --requirement ${CMAKE_CURRENT_LIST_DIR}/xgrammar.txt --dest ${work})
file(REMOVE_RECURSE ${work}/pip)
file(ARCHIVE_EXTRACT INPUT ${work}/${release}.tar.gz DESTINATION ${work})

set(source ${work}/${release})
file(COPY ${source}/include/xgrammar ${source}/3rdparty/dlpack/include/dlpack
  DESTINATION ${folder}/include)
file(COPY ${source}/LICENSE ${source}/NOTICE ${source}/3rdparty/picojson/picojson.h
  DESTINATION ${folder}/licenses)
file(TOUCH ${work}/fetched)
