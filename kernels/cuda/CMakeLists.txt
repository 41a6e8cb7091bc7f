# Objects rather than an archive: tessera_kernels and tessera_shard refer to this library's two
# function tables, and it refers back to them.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
if(TESSERA_CUDNN)
  list(FILTER sources EXCLUDE REGEX "/cudnn_absent\\.c$")
endif()
# nvcc takes longer over CUDA's headers than over most kernels, so it compiles those as one file,
# and names must differ among them. The largest stay apart, and compile side by side.
set(large_kernels ops/attention_plain.cu ops/attention_cached.cu ops/loss.cu delta/delta_rule.cu)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cu)
list(REMOVE_ITEM kernels ${large_kernels})
list(TRANSFORM kernels REPLACE ".+" "#include \"kernels/cuda/\\0\"\n")
list(JOIN kernels "" includes)
file(CONFIGURE OUTPUT small_kernels.cu CONTENT "${includes}")
list(APPEND sources ${large_kernels} ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)

add_library(tessera_cuda OBJECT ${sources} ${PROJECT_SOURCE_DIR}/shard/collectives/collective_nccl.c)
target_include_directories(tessera_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(tessera_cuda PUBLIC tessera_kernels CUDA::cudart ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
# cuBLASLt is loaded at run time, and need not lie beside the runtime.
get_target_property(cublaslt_library CUDA::cublasLt IMPORTED_LOCATION)
get_filename_component(cublaslt_folder ${cublaslt_library} DIRECTORY)
target_link_options(tessera_cuda PUBLIC LINKER:-rpath,${cublaslt_folder})

set(cuda_flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -Xcompiler=-Wall,-Wextra,-Wshadow)
if(TESSERA_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings -Xptxas=--warning-as-error -Xcompiler=-Werror)
endif()
target_compile_options(tessera_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

if(TESSERA_CUDNN)
  # Apart, so that the tests can link it without compiling the frontend again.
  add_library(tessera_cudnn STATIC attention/cudnn_attention.cpp)
  target_include_directories(tessera_cudnn SYSTEM
    PUBLIC ${CUDNN_INCLUDE_DIR} PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
  target_compile_definitions(tessera_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  # It runs at start-up and for a few lookups a call, and compiles far sooner unoptimised. The
  # standard is spelled out for clang-tidy, whose default may be older than the compiler's.
  target_compile_options(tessera_cudnn PRIVATE -O0 -std=gnu++17)
  if(TESSERA_SANITIZE) # no sanitized test reaches it, and nearly all of it is NVIDIA's
    target_compile_options(tessera_cudnn PRIVATE -fno-sanitize=all -g0)
  endif()
  target_link_libraries(tessera_cudnn PUBLIC tessera_base CUDA::cudart ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
  if(TESSERA_COVERAGE)
    target_compile_options(tessera_cudnn PRIVATE --coverage -fprofile-filter-files=kernels/cuda/)
    target_link_libraries(tessera_cudnn PUBLIC gcov)
  endif()
  target_link_libraries(tessera_cuda PUBLIC tessera_cudnn)
endif()
