# The sequence example learns its made-up data, and reads a file however it was saved. FOLDER is for files.
function(run_example pattern)
  execute_process(COMMAND ${PROGRAM} ${ARGN} OUTPUT_VARIABLE printed ERROR_VARIABLE printed)
  if(NOT printed MATCHES "${pattern}")
    message(FATAL_ERROR "${PROGRAM} ${ARGN} should have printed ${pattern}, but printed:\n${printed}")
  endif()
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

function(run_on text pattern)
  file(WRITE ${FOLDER}/histories.txt "${text}")
  run_example("${pattern}" ${FOLDER}/histories.txt)
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

# A fifth of the test items are drawn at random, so 0.82 is the most that can be had. Guessing gives 0.1.
run_example("epoch 3 of 3.*\ntest HR@10: 0\\.(7[5-9]|8[0-4])[0-9]+ NDCG@10: 0\\.[5-7][0-9]+\n$")

run_on("1 1 2 3 4 5\n2 6 7 3 18446744073709551615\n3 8\n" "^3 users, 9 items, 3 examples\n.*HR@10")
string(ASCII 239 187 191 mark)
run_on("${mark}1\t1 2  3 4 5 \r\n\r\n2 6\t7 3 18446744073709551615\r\n\n3 8" "^${printed}$")
foreach(word x7 7x -7 1.5 6,7 18446744073709551616)
  run_on("1 1 2 3 4 5\n\n2 6 ${word} 8\n" "line 3: \"${word}\" is no id")
endforeach()
run_on("" "nothing to train on")
run_example("cannot read" ${FOLDER}/missing.txt)
run_example("cannot read" ${FOLDER})
