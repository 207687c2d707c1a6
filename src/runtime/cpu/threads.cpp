#include "runtime/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "core/portable.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace ng::cpu {
namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int thread_count() {
#ifdef _OPENMP
  if (!forked) return omp_get_max_threads();
#endif
  return 1;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  std::exception_ptr failure;
  std::once_flag first;
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    try {
      task(i);
    } catch (...) {
      std::call_once(first, [&] { failure = std::current_exception(); });
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_rows(int64_t rows, int64_t cols, const std::function<void(int64_t, int64_t)>& task) {
  constexpr int64_t kElementsPerTask = 16384;
  const int64_t step = ceil_div(kElementsPerTask, std::max<int64_t>(cols, 1));
  parallel_for(ceil_div(rows, step), [&](int64_t i) { task(i * step, std::min(rows, (i + 1) * step)); });
}

}  // namespace ng::cpu
