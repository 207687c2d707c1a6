// A shared library for library_test.cpp to find.
extern "C" int sample_twice(int value) { return 2 * value; }
