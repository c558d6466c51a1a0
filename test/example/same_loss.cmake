# The example learns synthetic pages, and equally well on threads and on 1, 2 and 3 processes.
include(${CMAKE_CURRENT_LIST_DIR}/loss_of.cmake)

loss_of(loss ${ON_THREADS})
require_learning(${loss})
loss_of(again ${ON_THREADS})
if(NOT again EQUAL loss)
  message(FATAL_ERROR "two runs gave 0.${loss} and 0.${again}")
endif()
foreach(processes IN LISTS PROCESSES)
  loss_of(other ${MPIEXEC} -n ${processes} ${ON_MPI})
  require_close(${loss} ${other} "${processes} processes")
endforeach()
