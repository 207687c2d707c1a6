#include "runtime/cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ng {
namespace {

auto making(int value) {
  return [value] { return std::make_shared<int>(value); };
}

TEST(Cache, ForgetsTheLeastRecentlyUsed) {
  Cache<int> cache(2);
  cache.get("a", making(1));
  cache.get("b", making(2));
  EXPECT_EQ(*cache.get("a", making(-1)), 1);
  cache.get("c", making(3));
  EXPECT_EQ(*cache.get("a", making(-1)), 1);
  EXPECT_EQ(*cache.get("b", making(-2)), -2);
}

TEST(Cache, AForgottenEntryLivesWhileItIsHeld) {
  Cache<int> cache(1);
  std::shared_ptr<int> held = cache.get("a", making(1));
  const std::weak_ptr<int> watcher = held;
  cache.get("b", making(2));
  EXPECT_EQ(*held, 1);
  held.reset();
  EXPECT_TRUE(watcher.expired());
}

TEST(Cache, AFailureLeavesItAsItWas) {
  Cache<int> cache(1);
  cache.get("a", making(1));
  EXPECT_THROW(cache.get("b", []() -> std::shared_ptr<int> { throw std::runtime_error("no plan"); }),
               std::runtime_error);
  EXPECT_EQ(*cache.get("a", making(-1)), 1);
  EXPECT_EQ(*cache.get("b", making(2)), 2);
}

TEST(Cache, ThreadsMakeEachEntryOnce) {
  constexpr int kKeys = 200;
  Cache<int> cache(kKeys);
  std::atomic<int> made = 0;
  const auto ask_for_all = [&] {
    for (int key = 0; key < kKeys; ++key) {
      const auto make = [&] {
        ++made;
        std::this_thread::yield();
        return std::make_shared<int>(key);
      };
      EXPECT_EQ(*cache.get(std::to_string(key), make), key);
    }
  };
  std::vector<std::thread> threads(8);
  for (std::thread& thread : threads) thread = std::thread(ask_for_all);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(made, kKeys);
}

}  // namespace
}  // namespace ng
