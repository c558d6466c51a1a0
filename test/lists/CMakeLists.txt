# Lists that must be complete, and cannot be derived.
rankops_add_python_test(docs.reference public_names.py ${PROJECT_SOURCE_DIR})
rankops_add_python_test(lists.contracts contracts.py ${PROJECT_SOURCE_DIR})
rankops_add_python_test(lists.private_names private_names.py ${PROJECT_SOURCE_DIR})
rankops_add_python_test(lists.gpu_figures gpu_figures.py ${PROJECT_SOURCE_DIR})
add_test(NAME lists.quiet_without_mpi COMMAND ${CMAKE_COMMAND} -DCHECKOUT=${PROJECT_SOURCE_DIR}
  -DBUILD=${CMAKE_CURRENT_BINARY_DIR}/without_mpi -DPREFIX=${CMAKE_PREFIX_PATH}
  -P ${PROJECT_SOURCE_DIR}/test/consumer/quiet_without_mpi.cmake)
