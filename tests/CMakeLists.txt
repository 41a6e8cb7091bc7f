# The test programs. They are outside the default target: build 'tests', then run ctest.
add_custom_target(tests)
pkg_check_modules(CMOCKA QUIET IMPORTED_TARGET GLOBAL cmocka)

# A cmocka program that ctest runs: tessera_test(NAME SOURCES ... LIBRARIES ...).
function(tessera_test name)
  cmake_parse_arguments(test "" "" "SOURCES;LIBRARIES" ${ARGN})
  if(NOT CMOCKA_FOUND)
    return()
  endif()
  add_executable(${name} EXCLUDE_FROM_ALL ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} PkgConfig::CMOCKA)
  add_dependencies(tests ${name})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(sim)
add_subdirectory(operations)
add_subdirectory(collectives)
add_subdirectory(cudnn)
add_subdirectory(system)
tessera_test(test_telemetry SOURCES telemetry/test_telemetry.c LIBRARIES tessera_engine)
tessera_test(test_normal SOURCES base/test_normal.c LIBRARIES tessera_base)
tessera_test(test_sort SOURCES base/test_sort.c LIBRARIES tessera_base)
