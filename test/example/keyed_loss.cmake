# The keyed example learns synthetic pages, and equally well on any number of threads or processes.
include(${CMAKE_CURRENT_LIST_DIR}/loss_of.cmake)

loss_of(loss ${PROGRAM} 1)
require_learning(${loss})
loss_of(other ${PROGRAM} 3)
require_close(${loss} ${other} "3 thread ranks")
if(MPIEXEC)
  loss_of(other ${MPIEXEC} -n 2 ${PROGRAM} 2)
  require_close(${loss} ${other} "2 processes")
endif()
