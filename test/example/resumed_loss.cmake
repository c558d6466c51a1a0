# The keyed example, stopped after one epoch, goes on as if it had not stopped.
include(${CMAKE_CURRENT_LIST_DIR}/loss_of.cmake)

function(require_printed pattern)
  execute_process(COMMAND ${PROGRAM} ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "expected ${pattern} in:\n${output}")
  endif()
endfunction()

file(REMOVE_RECURSE ${MODEL})
loss_of(uninterrupted ${PROGRAM} 3)
loss_of(stopped ${PROGRAM} 3 --epochs 1 --save ${MODEL})
require_printed("after epoch 1\nrank 0 [^\n]*\ntest AUC[^\n]*\ntest log loss: 0\\.${stopped}\n$" 3 --score ${MODEL})
require_printed("after epoch 1\nepoch 2.*test log loss: 0\\.${uninterrupted}\n$" 3 --resume ${MODEL})
loss_of(resumed ${PROGRAM} 2 --resume ${MODEL})
require_close(${uninterrupted} ${resumed} "2 ranks that resumed from 3")
