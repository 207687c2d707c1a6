# A user's project, which knows narrowgauge only as it is installed.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C)

find_package(narrowgauge 0.1 REQUIRED)
add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE narrowgauge::narrowgauge)
