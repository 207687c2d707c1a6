cmake_minimum_required(VERSION 3.25)
file(STRINGS include/narrowgauge/core.h version REGEX "^#define NG_VERSION_")
list(TRANSFORM version REPLACE "[^0-9]" "")
list(JOIN version . version)
project(narrowgauge VERSION ${version} LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

include(cmake/headers.cmake)
include(cmake/join.cmake)
include(cmake/precompile.cmake)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# NVRTC reads the kernels, the device headers, and the headers that the CPU back end shares with them.
file(GLOB_RECURSE kernel_sources RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS
  src/*.cu src/*.cuh src/*_params.h)
list(APPEND kernel_sources
  core/any_element.h core/divisor.h core/formats.h core/math.h core/philox.h core/portable.h core/traits.h)
list(TRANSFORM kernel_sources PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE kernel_paths)
add_custom_command(
  OUTPUT embedded_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DFILES=${kernel_sources}"
          -DOUTPUT=embedded_sources.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_paths} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  src/core/*.cpp src/runtime/*.cpp src/ops/*.cpp src/layers/*.cpp src/c_api/*.cpp)
add_library(narrowgauge SHARED ${sources} embedded_sources.cpp)
precompile(narrowgauge)
target_include_directories(narrowgauge PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_link_libraries(narrowgauge
  PUBLIC $<BUILD_INTERFACE:narrowgauge_headers> PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Loops may vectorise across selects and marked reductions, but no multiply is fused with an add.
target_compile_options(narrowgauge PRIVATE
  -fno-math-errno -fno-trapping-math -ffp-contract=off -fopenmp-simd -fno-semantic-interposition)
target_link_options(narrowgauge PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)
# cuDNN's frontend is large and only plans, so optimising it would cost minutes and save nothing.
set_source_files_properties(src/ops/attention/cudnn.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
# What runs only while a pass is planned builds a third faster so.
file(GLOB planning_sources CONFIGURE_DEPENDS src/layers/*.cpp src/bindings/*specs.cpp src/bindings/environment.cpp)
set_source_files_properties(${planning_sources} PROPERTIES COMPILE_OPTIONS -O1)
if(OpenMP_CXX_FOUND)
  target_link_libraries(narrowgauge PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler lacks OpenMP, so the CPU back end will use one thread.")
endif()
join_sources(narrowgauge)

if(NOT SKBUILD)
  add_subdirectory(examples)
  add_subdirectory(tests/cpp EXCLUDE_FROM_ALL)
endif()

# tvm-ffi's Python package loads its own library first, so this one needs no path to it.
file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
add_library(narrowgauge_python MODULE ${binding_sources})
precompile(narrowgauge_python <tvm/ffi/container/array.h> <tvm/ffi/container/map.h> <tvm/ffi/function.h>)
set_target_properties(narrowgauge_python PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(narrowgauge_python PRIVATE narrowgauge)
file(GLOB xla_sources CONFIGURE_DEPENDS src/bindings/xla_*.cpp)
set_source_files_properties(${xla_sources} PROPERTIES COMPILE_OPTIONS "-isystem;${XLA_HEADERS}")
join_sources(narrowgauge_python)

include(cmake/install.cmake)
option(NARROWGAUGE_PORTABLE "Need nothing of the system but its C library, as a manylinux wheel must" OFF)
if(NARROWGAUGE_PORTABLE)
  include(cmake/portable.cmake)
endif()
