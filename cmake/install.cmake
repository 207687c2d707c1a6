# The layout of the Python package's folder, which is also the prefix for find_package(narrowgauge).
include(CMakePackageConfigHelpers)

install(TARGETS narrowgauge EXPORT narrowgauge
  LIBRARY DESTINATION narrowgauge/lib INCLUDES DESTINATION narrowgauge/include)
install(TARGETS narrowgauge_python LIBRARY DESTINATION narrowgauge/lib)
install(DIRECTORY include/ DESTINATION narrowgauge/include)
install(FILES ${TVM_FFI_HEADERS}/dlpack/dlpack.h DESTINATION narrowgauge/include/dlpack)

set(config_folder narrowgauge/lib/cmake/narrowgauge)
install(EXPORT narrowgauge NAMESPACE narrowgauge:: FILE narrowgaugeConfig.cmake DESTINATION ${config_folder})
# The C API only grows.
write_basic_package_version_file(narrowgaugeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/narrowgaugeConfigVersion.cmake DESTINATION ${config_folder})
