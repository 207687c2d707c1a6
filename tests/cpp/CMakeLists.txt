# Python tells the library where NVIDIA's wheels are. These programs have no Python, so the build tells them.
string(REPLACE ";" ":" joined_folders "${package_folders}")
add_library(test_packages OBJECT packages.cpp)
target_compile_definitions(test_packages PRIVATE NG_PACKAGE_FOLDERS="${joined_folders}")
target_link_libraries(test_packages PUBLIC narrowgauge Threads::Threads)

file(GLOB kernel_plans CONFIGURE_DEPENDS kernel_plans/*.cpp)
add_executable(compile_kernels compile_kernels.cpp ${kernel_plans})
precompile(compile_kernels)
target_compile_options(compile_kernels PRIVATE -O0)  # Its time is all NVRTC's.
target_link_libraries(compile_kernels PRIVATE test_packages)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  add_custom_target(run_cpp_tests VERBATIM COMMAND ${CMAKE_COMMAND} -E echo
    "SKIPPED the C++ tests: GoogleTest was not found. Install it (libgtest-dev on Debian) and run `make clean`.")
  return()
endif()

add_library(sample_library SHARED sample_library.cpp)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_library(test_objects OBJECT ${test_sources})
precompile(test_objects <gtest/gtest.h>)
target_compile_definitions(test_objects PRIVATE NG_SAMPLE_LIBRARY="$<TARGET_FILE:sample_library>")
target_compile_options(test_objects PRIVATE -O0 -ffp-contract=off)  # They take longer to build than to run.
target_link_libraries(test_objects PUBLIC narrowgauge GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(test_objects sample_library)

add_executable(cpp_tests)
target_link_libraries(cpp_tests PRIVATE test_objects test_packages)
set(runs COMMAND cpp_tests --gtest_brief=1)
include(sanitizers.cmake)
add_custom_target(run_cpp_tests ${runs} USES_TERMINAL)
