# Runs the tests a second time, on the code that they reach built with AddressSanitizer and UBSan.
include(CheckCXXSourceCompiles)
include(CMakePushCheckState)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
cmake_push_check_state(RESET)
set(CMAKE_REQUIRED_LINK_OPTIONS ${sanitizers})
check_cxx_source_compiles("int main() {}" HAVE_SANITIZERS)
cmake_pop_check_state()
option(NARROWGAUGE_SANITIZE_TESTS "Run the C++ tests under ASan and UBSan too" ${HAVE_SANITIZERS})
if(NOT NARROWGAUGE_SANITIZE_TESTS)
  list(APPEND runs COMMAND ${CMAKE_COMMAND} -E echo "SKIPPED the sanitizers: NARROWGAUGE_SANITIZE_TESTS is off.")
  return()
endif()

# These take the place of the library's own copies, and the library supplies whatever is not listed.
set(reached core/* runtime/* runtime/*/* ops/attention/cudnn_pass ops/attention/cudnn_rules ops/attention/cudnn_speed
  ops/activation/* ops/copy/* ops/fused_gemm/* ops/gemm/* ops/grouped/group* ops/norm/* ops/quantize/* ops/reduce/*)
list(TRANSFORM reached REPLACE .+ "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
file(GLOB reached CONFIGURE_DEPENDS ${reached})
list(FILTER reached EXCLUDE REGEX "/(cublas|dlpack|replayer|scale_update)\\.cpp$")  # No test runs these.
add_executable(sanitized_tests ${reached})
precompile(sanitized_tests)
set_target_properties(sanitized_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy has seen them.
target_compile_options(sanitized_tests PRIVATE $<TARGET_PROPERTY:narrowgauge,COMPILE_OPTIONS> -O0)
target_link_libraries(sanitized_tests PRIVATE test_objects test_packages $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_link_options(sanitized_tests PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/sanitized.map)

foreach(target test_objects sanitized_tests)
  target_compile_options(${target} PRIVATE ${sanitizers} -g1 -D_GLIBCXX_ASSERTIONS)
endforeach()
join_sources(sanitized_tests)
target_link_options(test_objects INTERFACE ${sanitizers})
list(APPEND runs COMMAND sanitized_tests --gtest_brief=1)
