# Sends, receives and all-to-all between forked ranks, linked once with the real libraries and once
# with the simulator.
function(collectives_program name)
  add_executable(${name} EXCLUDE_FROM_ALL test_collectives.c rank.c)
  target_link_libraries(${name} PRIVATE tessera_shard ${ARGN})
  add_dependencies(tests ${name})
endfunction()

collectives_program(test_collectives $<TARGET_NAME_IF_EXISTS:tessera_cuda>)
if(TARGET test_operations) # which is the target that one builds for scripts/gpu-check.sh
  add_dependencies(test_operations test_collectives)
endif()
if(TESSERA_CPU)
  add_test(NAME test_collectives COMMAND test_collectives cpu)
endif()
if(TARGET tessera_cuda_sim)
  collectives_program(test_collectives_sim tessera_cuda_sim sim_no_cudnn)
  if(TARGET test_operations_sim)
    add_dependencies(test_operations_sim test_collectives_sim)
  endif()
  target_compile_definitions(test_collectives_sim PRIVATE SIMULATED)
  add_test(NAME test_collectives_sim COMMAND test_collectives_sim cuda)
  # As on a machine with one GPU, which the ranks share.
  add_test(NAME test_collectives_sim_one_gpu COMMAND test_collectives_sim cuda)
  set_tests_properties(test_collectives_sim_one_gpu PROPERTIES
    ENVIRONMENT "TESSERA_SIM_DEVICES=1;TESSERA_SIM_ORDER=early")
endif()
