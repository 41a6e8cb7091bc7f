# The program again, for tests/system/test_seams.py. Its CUDA back end is the simulator's.
add_executable(tessera-seams EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/engine/cli/main.c variants.c)
target_link_libraries(tessera-seams PRIVATE tessera_product
  $<TARGET_NAME_IF_EXISTS:tessera_cuda_sim> $<TARGET_NAME_IF_EXISTS:sim_cudnn>)
target_link_options(tessera-seams PRIVATE LINKER:--wrap=resolve_config)
add_dependencies(tests tessera-seams)

tessera_test(test_mesh SOURCES test_mesh.c LIBRARIES tessera_shard)
