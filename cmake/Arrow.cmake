# tessera-arrow, through which Parquet and Arrow files are read. It is a program of its own, so
# that Arrow may come with its own C++ runtime and compression libraries, as conda's and pip's do.
set(TESSERA_ARROW AUTO CACHE STRING "Read Parquet and Arrow files: ON, OFF or AUTO")
set(TESSERA_ARROW_ROOT ${PROJECT_SOURCE_DIR}/.deps/arrow CACHE PATH
  "A prefix that has Apache Arrow's C++ library, or pyarrow from pip")
if(NOT TESSERA_ARROW)
  file(REMOVE ${PROJECT_BINARY_DIR}/tessera-arrow)
  return()
endif()

# pip's libraries have no name without a version.
file(GLOB wheel ${TESSERA_ARROW_ROOT}/lib/python3*/site-packages/pyarrow)
file(GLOB wheel_arrow ${TESSERA_ARROW_ROOT}/lib/python3*/site-packages/pyarrow/libarrow.so.*)
file(GLOB wheel_parquet ${TESSERA_ARROW_ROOT}/lib/python3*/site-packages/pyarrow/libparquet.so.*)
list(TRANSFORM wheel_arrow REPLACE ".*/" "")
list(TRANSFORM wheel_parquet REPLACE ".*/" "")
find_path(arrow_headers parquet/arrow/reader.h HINTS ${TESSERA_ARROW_ROOT} ${wheel}
  PATH_SUFFIXES include NO_CACHE)
set(places HINTS ${TESSERA_ARROW_ROOT}/lib ${wheel} NO_CACHE)
find_library(arrow_library NAMES arrow ${wheel_arrow} NAMES_PER_DIR ${places})
find_library(parquet_library NAMES parquet ${wheel_parquet} NAMES_PER_DIR ${places})

set(arrow_version 0)
if(arrow_headers AND arrow_library AND parquet_library)
  file(STRINGS ${arrow_headers}/arrow/util/config.h line REGEX "define ARROW_VERSION_MAJOR")
  string(REGEX MATCH "[0-9]+" arrow_version "${line}")
endif()
if(arrow_version LESS 21)
  set(missing "Apache Arrow 21 or later was not found; scripts/install-deps.sh installs it.")
  if(NOT TESSERA_ARROW STREQUAL AUTO)
    message(FATAL_ERROR ${missing})
  endif()
  message(STATUS "Parquet and Arrow files: off. ${missing}")
  return()
endif()
message(STATUS "Parquet and Arrow files: ${arrow_library}")

add_executable(tessera-arrow data/corpus/arrow_rows.cpp data/corpus/parquet/parquet_server.cpp)
get_filename_component(arrow_folder ${arrow_library} DIRECTORY)
set_target_properties(tessera-arrow PROPERTIES CXX_STANDARD 20 INSTALL_RPATH ${arrow_folder})
target_include_directories(tessera-arrow SYSTEM PRIVATE ${arrow_headers})
target_include_directories(tessera-arrow SYSTEM PRIVATE ${JANSSON_INCLUDE_DIRS})
target_link_libraries(tessera-arrow PRIVATE ${parquet_library} ${arrow_library})
# The compiler's C++ runtime may be older than the one that Arrow needs and finds beside itself.
target_link_options(tessera-arrow PRIVATE LINKER:--allow-shlib-undefined)
add_dependencies(tessera tessera-arrow)
