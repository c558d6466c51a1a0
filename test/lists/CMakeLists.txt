# Lists that must be complete, and cannot be derived.
rankops_add_python_test(docs.reference public_names.py ${PROJECT_SOURCE_DIR})
rankops_add_python_test(lists.contracts contracts.py ${PROJECT_SOURCE_DIR})
