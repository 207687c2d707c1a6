#include "runtime/cpu/blas.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "runtime/fork.h"

namespace ng::cpu {
namespace {

// CBLAS's constants.
constexpr int kRowMajor = 101;
constexpr int kAsIs = 111;
constexpr int kTransposed = 112;

struct OpenBlas {
  using Sgemm = void(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*,
                     int);
  using Sgemv = void(int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

  Library library{{"OpenBLAS",
                   {"libscipy_openblas.so"},
                   {"scipy_openblas32/lib"},
                   "Run `pip install scipy-openblas32`, or add its lib folder to NARROWGAUGE_LIBRARY_PATH."}};
  Sgemm* sgemm = library.function<Sgemm>("scipy_cblas_sgemm");
  Sgemv* sgemv = library.function<Sgemv>("scipy_cblas_sgemv");

  // A second pool of spinning threads would fight OpenMP's for the cores.
  OpenBlas() { library.function<void(int)>("scipy_openblas_set_num_threads")(1); }
};

// Loading it takes a lock, and so does each product, for its buffer. So callers hold a NoFork.
const OpenBlas& openblas() {
  static const OpenBlas instance;
  return instance;
}

int narrow(int64_t value) {
  if (value > std::numeric_limits<int>::max()) {
    fail(Fault::kUnsupported,
         "gemm: a dimension or stride is {}, and the CPU's limit is 2^31 - 1. Split the matrix.", value);
  }
  return static_cast<int>(value);
}

// BLAS checks the stride even of a single row.
int stride_of(const BlasOperand& operand, int64_t rows, int64_t cols) {
  return narrow(std::max({operand.stride, operand.transposed ? rows : cols, int64_t{1}}));
}

}  // namespace

void sgemm(int64_t m, int64_t n, int64_t k, float alpha, BlasOperand a, BlasOperand b, float beta, float* c,
           int64_t c_stride) {
  const NoFork no_fork;
  openblas().sgemm(kRowMajor, a.transposed ? kTransposed : kAsIs, b.transposed ? kTransposed : kAsIs,
                   narrow(m), narrow(n), narrow(k), alpha, a.data, stride_of(a, m, k), b.data,
                   stride_of(b, k, n), beta, c, stride_of({c, c_stride}, m, n));
}

void sgemv(int64_t n, int64_t k, float alpha, BlasOperand x, BlasOperand b, float* y) {
  std::fill_n(y, n, 0.0F);  // BLAS may scale what is there by 0, which would keep a NaN.
  const NoFork no_fork;
  openblas().sgemv(kRowMajor, b.transposed ? kAsIs : kTransposed, narrow(b.transposed ? n : k),
                   narrow(b.transposed ? k : n), alpha, b.data, stride_of(b, k, n), x.data,
                   x.transposed ? stride_of(x, 1, k) : 1, 1.0F, y, 1);
}

LibraryInfo blas_info() {
  const NoFork no_fork;
  const Library& library = openblas().library;
  std::istringstream config(library.function<const char*()>("scipy_openblas_get_config")());
  std::string name;
  std::string version;
  config >> name >> version;
  return {version, library.path()};
}

}  // namespace ng::cpu
