// Threads and vector instructions for the CPU back end.
#pragma once

#include <cstdint>
#include <functional>

// Compiles a leaf function, with all that it calls, for AVX2 as well as for the baseline. Neither version
// fuses multiplies with adds, so they give the same bits unless the function reduces.
#if defined(__x86_64__) && !defined(__clang__)
#define NG_VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define NG_VECTORISED
#endif

namespace ng::cpu {

// Runs task(0) to task(count - 1) on OpenMP's threads, which PyTorch shares, and rethrows the first
// exception. Cut work into tasks by shape alone: then results do not depend on the number of threads.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

// Calls task(begin, end) on ranges of rows that hold enough elements to be worth a thread.
void parallel_rows(int64_t rows, int64_t cols, const std::function<void(int64_t, int64_t)>& task);

int thread_count();

}  // namespace ng::cpu
