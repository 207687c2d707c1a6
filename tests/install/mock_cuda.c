// Stands in for the driver and for each library of the toolkit. The environment gives their versions.
#include <stdio.h>
#include <stdlib.h>

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): the names are NVIDIA's.
static int setting(const char* name) {
  const char* value = getenv(name);
  return value == NULL ? 0 : (int)strtol(value, NULL, 10);
}

static int give(int* result, int value) {
  *result = value;
  return 0;
}

int cuInit(void) { return setting("START"); }
int cuDriverGetVersion(int* version) { return give(version, setting("DRIVER")); }
int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Mock GPU") < 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { kMultiprocessors = 16, kMajor = 75, kMinor = 76 };
  if (attribute == kMajor) return give(value, setting("ARCHITECTURE") / 10);
  if (attribute == kMinor) return give(value, setting("ARCHITECTURE") % 10);
  return give(value, attribute == kMultiprocessors ? 128 : 227 << 10);
}

int nvrtcVersion(int* major, int* minor) {
  return give(major, setting("NVRTC") / 1000) + give(minor, setting("NVRTC") % 1000 / 10);
}
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 1); }
int nvrtcGetSupportedArchs(int* architectures) { return give(architectures, setting("TARGET")); }

size_t cublasLtGetVersion(void) { return setting("CUBLAS"); }
int cublasLtMatmulAlgoGetHeuristic(void) { return 0; }
const char* cublasLtGetStatusString(void) { return "the mock has no algorithm"; }

size_t cudnnGetVersion(void) { return setting("CUDNN"); }
size_t cudnnGetCudartVersion(void) { return setting("CUDNN_CUDA"); }
int cudaRuntimeGetVersion(int* version) { return give(version, 12060); }
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
