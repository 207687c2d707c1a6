// Keeps fork() from copying a lock that another thread holds, which nothing would release in the child.
#pragma once

#include <mutex>

namespace ng {

// While one lives, other threads' forks wait. Hold one around a call that takes another library's locks.
// Never call Python under it: Python forks with its own lock held.
class NoFork {
 public:
  NoFork() { begin(); }
  ~NoFork() { end(); }
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;

  static void begin();
  static void end();
};

// A mutex that a forked child finds unlocked, with what it guards whole. The locks of a launch need not be of
// this kind: CUDA refuses a child before it reaches them.
class Mutex {
 public:
  void lock() {
    NoFork::begin();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    NoFork::end();
  }

 private:
  std::mutex mutex_;
};

}  // namespace ng
