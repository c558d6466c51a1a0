# Runs the guides' programs, which lie in the directory PROGRAMS, and checks what the guides say of
# them. The one for MPI is run if it was built.
function(expect pattern)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${PROGRAMS} OUTPUT_VARIABLE printed
    ECHO_OUTPUT_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT printed MATCHES "${pattern}")
    message(FATAL_ERROR "${ARGN} should have printed ${pattern}")
  endif()
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE ${PROGRAMS}/model ${PROGRAMS}/keyed_model ${PROGRAMS}/feed)
expect("^step 1: loss 0\\.69.*step 1200: loss 0\\.0[0-9]+\nAUC (0\\.99[0-9]|1\\.000)\n$" ./train)
expect("step 1200: loss 0\\.0[0-9]+\n$" ./train_threads)
if(EXISTS ${PROGRAMS}/train_mpi)
  expect("^${printed}$" mpirun -n 2 ./train_mpi)
endif()
expect("^serving version (12|24)\nthe right item came first on (99[0-9]|1000) of 1000 pages" ./serve)
set(health "the model is [0-9]+ s old, and")
expect("^serving version (12|24)\n${health} 0% [^\n]*\nrejected version (13|25)\n${health} 100% [^\n]*
pinned to version (12|24)\nserving version (14|26)\n$" ./bad_day)
expect("^the last candidate gets" ./layers)
