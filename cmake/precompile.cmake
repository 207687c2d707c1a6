# Parsing the same few outside headers is a third of a clean build. A compiler cache saves more, and cannot
# cache what uses a precompiled header.
function(precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <array> <cmath> <functional> <memory> <numeric> <optional> <span> <sstream> <string> <vector>
      ${ARGN})
  endif()
endfunction()
