# Writes the project that docs/guides describes into the directory GUIDES_PROJECT. Each block of C++ or
# CMake in a guide names its file in its first line, and the blocks of a file are joined in order.
cmake_minimum_required(VERSION 3.24)

set(guide_files "")
foreach(guide training scaling serving layers)
  file(READ ${CMAKE_CURRENT_LIST_DIR}/../../docs/guides/${guide}.md text)
  while(text MATCHES "```(cpp|cmake)\n([^`]*)```(.*)")
    set(code "${CMAKE_MATCH_2}")
    set(text "${CMAKE_MATCH_3}")
    if(NOT code MATCHES "^(//|#) ([A-Za-z_]+\\.[a-z]+)(, continued)?\n")
      message(FATAL_ERROR "A block in ${guide}.md does not name its file:\n${code}")
    endif()
    list(APPEND guide_files ${CMAKE_MATCH_2})
    string(APPEND code_of_${CMAKE_MATCH_2} "${code}")
  endwhile()
endforeach()

list(REMOVE_DUPLICATES guide_files)
foreach(name IN LISTS guide_files)
  set(code "${code_of_${name}}")
  file(CONFIGURE OUTPUT ${GUIDES_PROJECT}/${name} CONTENT "@code@" @ONLY)
endforeach()
