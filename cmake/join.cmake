option(NARROWGAUGE_JOIN_SOURCES "Compile many files as one: faster from clean, and slower after an edit" OFF)
add_custom_target(files_alone)

# Replaces a target's sources with joined ones. Call it once the target and its sources have their options.
function(join_sources target)
  if(NOT NARROWGAUGE_JOIN_SOURCES)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  set(kinds)
  set(kept)
  set(joined)
  foreach(source IN LISTS sources)
    get_source_file_property(generated ${source} GENERATED)
    get_source_file_property(apart ${source} SKIP_PRECOMPILE_HEADERS)
    # Inlining depends on a file's size, and the CPU kernels are tested as they ship.
    if(generated OR apart OR (target STREQUAL "narrowgauge" AND source MATCHES "cpu[^/]*$"))
      list(APPEND kept ${source})
      continue()
    endif()
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    string(MD5 kind "${options}")
    list(APPEND kinds ${kind})
    list(APPEND files_${kind} ${source})
    list(APPEND joined ${source})
    set(options_${kind} ${options})
  endforeach()

  set(script ${PROJECT_SOURCE_DIR}/scripts/join.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script} ${joined})
  list(REMOVE_DUPLICATES kinds)
  foreach(kind IN LISTS kinds)
    list(FIND kinds ${kind} number)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${script} ${PROJECT_BINARY_DIR}/joined/${target}_${number}_ ${files_${kind}}
      OUTPUT_VARIABLE units COMMAND_ERROR_IS_FATAL ANY)
    # GCC warns of a private type in a member of another, unless they are in the main file.
    set_property(SOURCE ${units} PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    if(options_${kind})
      set_property(SOURCE ${units} APPEND PROPERTY COMPILE_OPTIONS ${options_${kind}})
    endif()
    list(APPEND kept ${units})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${kept})

  get_target_property(exported ${target} EXPORT_COMPILE_COMMANDS)
  if(exported)
    parse_alone(${target} ${joined})
  endif()
endfunction()

# A joined file could lean on its neighbour's includes, so `files_alone` parses each by itself. This also keeps
# the files in compile_commands.json, for clang-tidy.
function(parse_alone target)
  add_library(${target}_alone OBJECT EXCLUDE_FROM_ALL ${ARGN})
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS CXX_VISIBILITY_PRESET INCLUDE_DIRECTORIES LINK_LIBRARIES
                   POSITION_INDEPENDENT_CODE)
    get_property(value TARGET ${target} PROPERTY ${property})
    set_property(TARGET ${target}_alone PROPERTY ${property} ${value})
  endforeach()
  get_target_property(precompiled ${target} PRECOMPILE_HEADERS)
  if(precompiled)
    target_precompile_headers(${target}_alone REUSE_FROM ${target})
    target_compile_definitions(${target}_alone PRIVATE ${target}_EXPORTS)  # As when the header was compiled.
  endif()
  target_compile_options(${target}_alone PRIVATE -fsyntax-only)
  add_dependencies(files_alone ${target}_alone)
endfunction()
