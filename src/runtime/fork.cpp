#include "runtime/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace ng {
namespace {

using namespace std::chrono_literals;

// A fork that still cannot have its turn goes ahead. Another library's fork handler may hold what a thread
// needs to finish, and a child seldom needs what that thread holds.
constexpr auto kForksPatience = 20s;
// Threads let a waiting fork go first, or busy ones would starve it. They do so only for a while, since the
// fork may be waiting for a thread that waits for them.
constexpr auto kCourtesy = 200ms;
constexpr int kClosed = -1;

std::atomic<int> holders = 0;  // The threads that hold forks off, or kClosed during one.
std::atomic<int> waiting_forks = 0;
thread_local int depth = 0;
thread_local bool has_closed = false;

template <class Condition>
bool wait_until(const Condition& holds, std::chrono::milliseconds patience) {
  if (holds()) return true;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
    if (holds()) return true;
  }
  return false;
}

bool try_to_enter() {
  for (int count = holders; count != kClosed;) {
    if (holders.compare_exchange_weak(count, count + 1)) return true;
  }
  return false;
}

bool try_to_close() {
  int none = 0;
  return holders.compare_exchange_strong(none, kClosed);
}

// A thread that forks under a lock is in a library that starts a program, as the CUDA driver may.
void before_fork() {
  ++waiting_forks;
  has_closed = depth == 0 && wait_until(try_to_close, kForksPatience);
}

void in_parent() {
  if (has_closed) holders = 0;
  --waiting_forks;
}

void in_child() {
  holders = depth > 0 ? 1 : 0;
  waiting_forks = 0;
}

[[maybe_unused]] const int kForkHandlers = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

void NoFork::begin() {
  if (depth++ > 0) return;
  wait_until([] { return waiting_forks == 0; }, kCourtesy);
  while (!try_to_enter()) std::this_thread::sleep_for(100us);
}

void NoFork::end() {
  if (--depth == 0) --holders;
}

}  // namespace ng
