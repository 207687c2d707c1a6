# Each C file is a program. Building them as strict C99 keeps the public headers so.
file(GLOB programs CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE -Wpedantic)
  target_link_libraries(${name} PRIVATE narrowgauge m)
endforeach()
