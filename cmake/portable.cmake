# Makes libraries that run wherever the C library is as new as the compiler's sysroot.

# Each has a private C++ runtime, so it does not matter which libstdc++ the process loaded first. They share
# libgcc_s, whose unwinder carries exceptions from one to the other.
target_link_options(narrowgauge PRIVATE -static-libstdc++)
target_link_options(narrowgauge_python PRIVATE
  -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/binding_exports.map)

function(find_compiler_file variable name)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name}
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${path} path)
  set(${variable} ${path} PARENT_SCOPE)
endfunction()

# OpenMP's runtime keeps its name, where auditwheel would change it. The process then has one copy and one
# pool of threads, which torch.set_num_threads() governs.
find_compiler_file(openmp_runtime libgomp.so)
install(PROGRAMS ${openmp_runtime} DESTINATION narrowgauge/lib RENAME libgomp.so.1)

# conda-forge's GCC adds its own folder to every library's search path, unless it is given GCC's own specs.
find_compiler_file(plain_specs builtin.specs)
if(EXISTS ${plain_specs})
  target_link_options(narrowgauge PRIVATE -specs=${plain_specs})
  target_link_options(narrowgauge_python PRIVATE -specs=${plain_specs})
endif()
