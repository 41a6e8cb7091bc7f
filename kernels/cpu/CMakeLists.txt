# gemm/ and vector/ are compiled once for each instruction set; instructions.c picks one at run time.
# The paired set is gemm/ alone, and the amx set its attention with the matmuls of amx/.
# Only the sets that end in _f16 take fp16. A branch for it in the others' loops would slow them, and
# change which products the compiler fuses with sums, and so the results' last bits.
function(tessera_vector_kernels target name lanes)
  set(cpu ${PROJECT_SOURCE_DIR}/kernels/cpu)
  set(paired 1)
  string(COMPARE EQUAL ${name} amx amx)
  if(amx)
    set(sources ${cpu}/gemm/attention_backward.c ${cpu}/gemm/attention_forward.c
      ${cpu}/amx/attention_products.c ${cpu}/amx/table.c)
  elseif(name STREQUAL "paired")
    file(GLOB sources CONFIGURE_DEPENDS ${cpu}/gemm/*.c)
  else()
    file(GLOB sources CONFIGURE_DEPENDS ${cpu}/gemm/*.c ${cpu}/vector/*.c)
    set(paired 0)
  endif()
  set(with_f16 0)
  if(name MATCHES "_f16$")
    set(with_f16 1)
  endif()
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_compile_definitions(${target} PRIVATE
    INSTRUCTION_SET=${name} LANES=${lanes} PAIRED=${paired} AMX=${amx} WITH_F16=${with_f16})
  target_compile_options(${target} PRIVATE -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_C)
endfunction()

tessera_vector_kernels(tessera_vector_baseline baseline 4)
tessera_vector_kernels(tessera_vector_baseline_f16 baseline_f16 4)
target_sources(tessera_kernels PRIVATE attention_check.c backend.c fp8_matmul.c instructions.c
  matmul_plain.c matmul_router.c onednn.c padded_groups.c streams.c
  $<TARGET_OBJECTS:tessera_vector_baseline> $<TARGET_OBJECTS:tessera_vector_baseline_f16>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  tessera_vector_kernels(tessera_vector_avx2 avx2 8 -mavx2 -mfma)
  # Every processor with AVX2 has F16C, which is older.
  tessera_vector_kernels(tessera_vector_avx2_f16 avx2_f16 8 -mavx2 -mfma -mf16c)
  tessera_vector_kernels(tessera_vector_avx512 avx512 16 ${avx512})
  tessera_vector_kernels(tessera_vector_paired paired 16 ${avx512} -mavx512bf16)
  tessera_vector_kernels(tessera_vector_amx amx 16 ${avx512} -mavx512bf16)
  target_sources(tessera_kernels PRIVATE amx_permission.c $<TARGET_OBJECTS:tessera_vector_avx2>
    $<TARGET_OBJECTS:tessera_vector_avx512> $<TARGET_OBJECTS:tessera_vector_paired>
    $<TARGET_OBJECTS:tessera_vector_amx> $<TARGET_OBJECTS:tessera_vector_avx2_f16>)
endif()
target_include_directories(tessera_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(tessera_kernels PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_C)

target_sources(tessera_shard PRIVATE
  ${PROJECT_SOURCE_DIR}/shard/collectives/collective_gloo.c ${PROJECT_SOURCE_DIR}/shard/collectives/gloo_link.cpp)
target_include_directories(tessera_shard SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(tessera_shard PRIVATE ${GLOO_LIBRARY})
