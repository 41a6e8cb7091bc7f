# Decides TESSERA_CUDA: on where nvcc, cuBLASLt and NCCL are found. Sets TESSERA_CUDNN where cuDNN 9
# and its frontend are there too.
#
# Hints: CUDAToolkit_ROOT, NCCL_ROOT, CUDNN_ROOT and CUDNN_FRONTEND_ROOT. After those, the toolkit
# and the system, NCCL and cuDNN are looked for in the nvidia/ folder of Python's packages.
option(TESSERA_COVERAGE "Count the lines of the CUDA back end that the tests execute" OFF)
option(TESSERA_FIND_CUDNN "Use cuDNN's attention where cuDNN is found" ON)
set(TESSERA_CUDNN OFF)
if(DEFINED TESSERA_CUDA AND NOT TESSERA_CUDA)
  message(STATUS "CUDA back end: OFF")
  return()
endif()

find_program(TESSERA_PYTHON python3)

# Sets PREFIX_INCLUDE_DIR and PREFIX_LIBRARY. Python's packages hold only the versioned file.
function(tessera_find_nvidia prefix name soname)
  set(python_folders "")
  if(TESSERA_PYTHON)
    execute_process(OUTPUT_VARIABLE python_folders ERROR_QUIET COMMAND ${TESSERA_PYTHON} -c
      "import nvidia; print(*(p + '/${name}' for p in nvidia.__path__), sep=';', end='')")
  endif()
  set(places HINTS ${${prefix}_ROOT} $ENV{${prefix}_ROOT} ${CUDAToolkit_BIN_DIR}/..
    PATHS ${python_folders})
  find_path(${prefix}_INCLUDE_DIR ${name}.h ${places} PATH_SUFFIXES include)
  find_library(${prefix}_LIBRARY NAMES lib${name}.so.${soname} ${places} PATH_SUFFIXES lib lib64)
endfunction()

# Sets NCCL_HEADER_VERSION, as in 2.28.9.
function(tessera_read_nccl_version)
  set(parts "")
  file(READ ${NCCL_INCLUDE_DIR}/nccl.h text)
  foreach(part MAJOR MINOR PATCH)
    string(REGEX MATCH "#define +NCCL_${part} +([0-9]+)" unused "${text}")
    list(APPEND parts ${CMAKE_MATCH_1})
  endforeach()
  list(JOIN parts . version)
  set(NCCL_HEADER_VERSION "${version}" PARENT_SCOPE)
endfunction()

# NVIDIA ships the frontend's headers in a Python package. They are the same for every platform, so
# one file is pinned. Nothing in it is run or installed.
function(tessera_fetch_frontend folder)
  set(package nvidia-cudnn-frontend==1.19.1)
  set(pinned_hash 241fba15057135fed04223c5e7171a44bb407cb67d706255f072192553984792)
  set(download ${PROJECT_BINARY_DIR}/cudnn-frontend-download)
  message(STATUS "Fetching ${package} into ${folder}")
  execute_process(TIMEOUT 120 OUTPUT_QUIET ERROR_VARIABLE complaint COMMAND
    ${TESSERA_PYTHON} -m pip download ${package} --dest ${download} --no-deps --only-binary=:all:
    --python-version 3.11 --platform manylinux_2_28_x86_64 --retries 1 --disable-pip-version-check)
  file(GLOB wheel ${download}/*.whl)
  if(NOT wheel)
    message(STATUS "pip could not fetch it: ${complaint}")
    return()
  endif()
  file(SHA256 ${wheel} hash)
  if(hash STREQUAL pinned_hash)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS include/*)
  else()
    message(STATUS "Its SHA-256 is ${hash}, not the pinned one")
  endif()
  file(REMOVE_RECURSE ${download})
endfunction()

# Sets CUDNN_FRONTEND_INCLUDE_DIR, fetching the headers if none of version 1.19 or later are here.
function(tessera_find_frontend)
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h PATH_SUFFIXES include
    HINTS ${CUDNN_FRONTEND_ROOT} $ENV{CUDNN_FRONTEND_ROOT} ${CUDNN_INCLUDE_DIR})
  set(version_header ${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h)
  if(EXISTS ${version_header})
    file(READ ${version_header} text)
    if(text MATCHES "MAJOR_VERSION +1[^0-9].*MINOR_VERSION +([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 19)
      return()
    endif()
  endif()
  unset(CUDNN_FRONTEND_INCLUDE_DIR CACHE)
  set(fetched ${PROJECT_SOURCE_DIR}/.deps/cudnn-frontend-1.19.1)
  if(NOT EXISTS ${fetched}/include/cudnn_frontend.h AND TESSERA_PYTHON)
    tessera_fetch_frontend(${fetched})
  endif()
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h PATHS ${fetched}/include NO_DEFAULT_PATH)
endfunction()

set(cuda_lacks "")
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublasLt)
  set(cuda_lacks "the CUDA toolkit, 12 or later, with nvcc and cuBLASLt (hint: CUDAToolkit_ROOT)")
else()
  tessera_find_nvidia(NCCL nccl 2)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    set(cuda_lacks "a C++ compiler that ${CUDAToolkit_NVCC_EXECUTABLE} works with (hint: CUDAHOSTCXX)")
  elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
    set(cuda_lacks "NCCL 2.27.3 or later (hint: NCCL_ROOT)")
  else()
    tessera_read_nccl_version()
    if(NCCL_HEADER_VERSION VERSION_LESS 2.27.3)
      set(cuda_lacks
        "NCCL 2.27.3 or later; ${NCCL_INCLUDE_DIR} has ${NCCL_HEADER_VERSION} (hint: NCCL_ROOT)")
      # So that a hint is followed next time.
      unset(NCCL_INCLUDE_DIR CACHE)
      unset(NCCL_LIBRARY CACHE)
    endif()
  endif()
endif()

if(cuda_lacks)
  if(TESSERA_CUDA)
    message(FATAL_ERROR "The CUDA back end needs ${cuda_lacks}.")
  endif()
  set(TESSERA_CUDA OFF)
  message(STATUS "CUDA back end: OFF, for lack of ${cuda_lacks}")
  return()
endif()

set(TESSERA_CUDA ON)
# Machine code for Ampere, Ada and Hopper; later GPUs compile Hopper's PTX when they first run it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # kernels/cuda links the shared one, and only there
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_FLAGS_RELEASE -O2)

if(NOT TESSERA_FIND_CUDNN)
  message(STATUS "CUDA back end: ON, with CUDA ${CUDAToolkit_VERSION}; cuDNN: OFF")
  return()
endif()
tessera_find_nvidia(CUDNN cudnn 9)
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  tessera_find_frontend()
endif()
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUDNN_FRONTEND_INCLUDE_DIR)
  set(TESSERA_CUDNN ON)
elseif(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  message(WARNING "cuDNN's frontend headers were not found and could not be fetched, so attention "
    "on a GPU will take a much slower kernel. Set CUDNN_FRONTEND_ROOT to a copy of "
    "https://github.com/NVIDIA/cudnn-frontend, 1.19 or later.")
else()
  message(WARNING "cuDNN 9 was not found, so attention on a GPU will take a much slower kernel. "
    "Install it, or set CUDNN_ROOT.")
endif()
message(STATUS "CUDA back end: ON, with CUDA ${CUDAToolkit_VERSION}; cuDNN: ${TESSERA_CUDNN}")
