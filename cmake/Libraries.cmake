# The libraries that every build needs.
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)

function(tessera_require name module package)
  pkg_check_modules(${name} QUIET IMPORTED_TARGET GLOBAL ${module})
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "${module} was not found. Install ${package}, or run scripts/install-deps.sh.")
  endif()
endfunction()

tessera_require(JANSSON jansson libjansson-dev)
tessera_require(YAML yaml-0.1 libyaml-dev)
tessera_require(ZSTD libzstd libzstd-dev)
tessera_require(XXHASH libxxhash libxxhash-dev)
tessera_require(ARCHIVE libarchive libarchive-dev)
tessera_require(HDF5 hdf5 libhdf5-dev)
tessera_require(PCRE2 libpcre2-8 libpcre2-dev)
tessera_require(UTF8PROC libutf8proc libutf8proc-dev)
tessera_require(ICU icu-uc libicu-dev)
tessera_require(ZLIB zlib zlib1g-dev)
tessera_require(SIMDJSON simdjson libsimdjson-dev)

# libcsv has no file for pkg-config.
find_library(CSV_LIBRARY csv)
if(NOT CSV_LIBRARY)
  message(FATAL_ERROR "libcsv was not found. Install libcsv-dev, or run scripts/install-deps.sh.")
endif()
