# Runs a click example on synthetic pages, and sets `result` to its test loss in millionths.
function(loss_of result)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  if(NOT output MATCHES "synthetic.*rank 0 of " OR NOT output MATCHES "pages/s\n.*test AUC: 0\\.[7-9][0-9]+\ntest log loss: 0\\.([0-9]+)\n$")
    message(FATAL_ERROR "unexpected output:\n${output}")
  endif()
  set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
endfunction()

# The best that knowing the position alone can do on these pages is 0.358.
function(require_learning loss)
  if(loss GREATER 345000)
    message(FATAL_ERROR "the loss is 0.${loss}")
  endif()
endfunction()

function(require_close loss other how)
  math(EXPR gap "${other} - ${loss}")
  if(gap GREATER 50 OR gap LESS -50)
    message(FATAL_ERROR "the loss is 0.${loss}, but 0.${other} on ${how}")
  endif()
endfunction()
