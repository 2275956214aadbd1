# Each file in this folder drives the real programs, and is one test of CTest's.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB system_tests test_*.py)
list(FILTER system_tests EXCLUDE REGEX test_packages) # All of that is slow.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS .)
foreach(file IN LISTS system_tests)
  cmake_path(GET file STEM stem)
  string(REPLACE "test_" "system." name ${stem})
  add_test(NAME ${name} COMMAND Python3::Interpreter -m pytest -m "not slow" ${file}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS system TIMEOUT 1200 COST 100
                       ENVIRONMENT LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}
                       ENVIRONMENT_MODIFICATION PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python)
endforeach()
set_tests_properties(system.gpu PROPERTIES LABELS gpu)
# pytest's summary begins with the count of skipped tests only if no test passed or failed.
set_tests_properties(system.gpu system.partitions PROPERTIES
                     SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in")
