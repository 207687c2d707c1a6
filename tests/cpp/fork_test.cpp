// A child that is forked while another thread is inside the library can use the library.
#include "runtime/fork.h"

#include <atomic>
#include <future>
#include <thread>

#include "runtime/cache.h"
#include "runtime/cpu/blas.h"
#include "runtime/cuda/kernel.h"
#include "support.h"

namespace ng {
namespace {

using namespace std::chrono_literals;

// One that hangs is killed.
bool holds_soon_in_child(const std::function<bool()>& body) {
  return holds_in_child([&] {
    alarm(60);
    return body();
  });
}

TEST(Fork, WaitsForAnEntryThatIsBeingMade) {
  Cache<int> cache(1);
  std::promise<void> begun;
  const std::jthread maker([&] {
    cache.get("key", [&] {
      begun.set_value();
      std::this_thread::sleep_for(100ms);
      return std::make_shared<int>(1);
    });
  });
  begun.get_future().wait();
  EXPECT_TRUE(
      holds_soon_in_child([&] { return *cache.get("key", [] { return std::make_shared<int>(2); }) == 1; }));
}

TEST(Fork, WaitsForAKernelThatIsBeingCompiled) {
  const ScratchFolder scratch;
  const ScopedVariable folder("NARROWGAUGE_CACHE_DIR", scratch.path());
  const auto compiles = [](const char* name) {
    const std::array kernels{cuda::Kernel::get("ops/reduce/reduce.cu", name, Target::described_gpu(86))};
    cuda::Kernel::prepare(kernels);
    return kernels[0]->binary().cubin.starts_with("\177ELF");
  };
  std::future<bool> compiling = std::async(std::launch::async, compiles, "ng::sum_partials<float>");
  while (fs::is_empty(scratch.path()) && compiling.wait_for(100us) != std::future_status::ready) {
  }
  EXPECT_TRUE(holds_soon_in_child(
      [&] { return compiles("ng::sum_partials<float>") && compiles("ng::sum_partials<ng::bf16>"); }));
  EXPECT_TRUE(compiling.get());
}

TEST(Fork, GetsItsTurnAmongThreadsThatMultiplyWithoutPause) {
  constexpr int64_t kSize = 128;
  const std::vector<float> ones(kSize * kSize, 1.0F);
  const auto multiplies = [&](std::vector<float>& out) {
    const cpu::BlasOperand operand{ones.data(), kSize};
    cpu::sgemm(kSize, kSize, kSize, 1.0F, operand, operand, 0.0F, out.data(), kSize);
    return out.back() == kSize;
  };
  std::vector<std::vector<float>> products(4, ones);
  std::atomic<int> running = 0;
  std::vector<std::jthread> threads;
  for (size_t i = 1; i < products.size(); ++i) {
    threads.emplace_back([&, i](const std::stop_token& token) {
      for (++running; !token.stop_requested();) multiplies(products[i]);
    });
  }
  while (running < std::ssize(threads)) std::this_thread::yield();
  for (int i = 0; i < 5; ++i) EXPECT_TRUE(holds_soon_in_child([&] { return multiplies(products[0]); }));
}

TEST(Fork, LetsAThreadThatItWaitsForWaitForAnother) {
  Mutex outer;
  Mutex inner;
  std::promise<void> begun;
  bool finished = false;
  const std::jthread holder([&] {
    const std::scoped_lock lock(outer);
    begun.set_value();
    std::this_thread::sleep_for(50ms);
    std::jthread([&] { const std::scoped_lock helpers(inner); }).join();
    finished = true;
  });
  begun.get_future().wait();
  EXPECT_TRUE(holds_soon_in_child([&] {
    const std::scoped_lock again(outer);
    return finished;
  }));
}

TEST(Fork, UnderALockDoesNotWaitForItself) {
  Mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(holds_soon_in_child([] { return true; }));
  EXPECT_LT(std::chrono::steady_clock::now() - start, 15s);
}

}  // namespace
}  // namespace ng
