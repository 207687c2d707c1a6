#include "runtime/cuda/disk_cache.h"

#include <sys/resource.h>

#include <csignal>
#include <future>
#include <thread>

#include "support.h"

namespace ng::cuda {
namespace {

using namespace std::string_literals;

TEST(DiskCache, ReturnsWhatWasWrittenUnderThatKey) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path() / "made" / "on {} demand");
  EXPECT_EQ(cache.read("key"), std::nullopt);
  for (const std::string& value : {"\0\n\r\xFF{}"s, ""s, std::string(1 << 20, 'x')}) {
    cache.write("key", value);
    EXPECT_EQ(cache.read("key"), value);
  }
  EXPECT_EQ(cache.read("other key"), std::nullopt);
}

TEST(DiskCache, AnyChangedOrMissingByteIsAMiss) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  cache.write("key", "a compiled kernel");
  const fs::path path = files_in(scratch.path()).at(0);
  const std::string entry = read_file(path);
  for (size_t i = 0; i < entry.size(); ++i) {
    write_file(path, entry.substr(0, i));
    EXPECT_EQ(cache.read("key"), std::nullopt) << "cut at byte " << i;
    std::string changed = entry;
    changed[i] ^= 1;
    write_file(path, changed);
    EXPECT_EQ(cache.read("key"), std::nullopt) << "changed at byte " << i;
  }
  write_file(path, entry + '\0');
  EXPECT_EQ(cache.read("key"), std::nullopt);
}

TEST(DiskCache, AnotherKeysEntryIsAMiss) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  cache.write("key 1", "first");
  const fs::path path = files_in(scratch.path()).at(0);
  const std::string entry = read_file(path);
  fs::remove(path);
  cache.write("key 2", "second");
  write_file(files_in(scratch.path()).at(0), entry);
  EXPECT_EQ(cache.read("key 2"), std::nullopt);
}

TEST(DiskCache, AFolderInAnEntrysPlaceIsAMiss) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  cache.write("key", "value");
  const fs::path path = files_in(scratch.path()).at(0);
  fs::remove(path);
  fs::create_directory(path);
  cache.write("key", "value");
  EXPECT_EQ(cache.read("key"), std::nullopt);
  EXPECT_EQ(files_in(scratch.path()), std::vector{path});
}

TEST(DiskCache, AWriteThatRunsOutOfSpaceLeavesTheOldEntry) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  cache.write("key", "old");
  EXPECT_TRUE(holds_in_child([&] {
    const rlimit limit{4096, 4096};
    if (std::signal(SIGXFSZ, SIG_IGN) == SIG_ERR || setrlimit(RLIMIT_FSIZE, &limit) != 0) return false;
    cache.write("key", std::string(1 << 16, 'x'));
    return true;
  }));
  EXPECT_EQ(cache.read("key"), "old");
  EXPECT_EQ(files_in(scratch.path()).size(), 1U);
}

TEST(DiskCache, ReadersSeeWholeEntriesWhileOthersWrite) {
  constexpr int kProcesses = 8;
  constexpr size_t kSize = 100000;
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path() / "cold");
  const auto write_and_read = [&](int process) {
    for (int round = 0; round < 40; ++round) {
      cache.write("key", std::string(kSize, static_cast<char>('a' + process)));
      const std::string value = cache.read("key").value_or("");
      if (value.empty() || value != std::string(kSize, value[0])) return false;
    }
    return true;
  };
  EXPECT_EQ(successes_in_children(kProcesses, write_and_read), kProcesses);
  EXPECT_EQ(files_in(scratch.path() / "cold").size(), 1U);
}

TEST(DiskCache, OneOfManyProcessesMakesAnEntry) {
  constexpr int kProcesses = 8;
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path() / "cold");
  const auto made_it = [&](int process) {
    const std::string own = std::to_string(process);
    return own == cache.read_or_make("key", [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      return std::string(own);
    });
  };
  EXPECT_EQ(successes_in_children(kProcesses, made_it), 1);
  EXPECT_EQ(files_in(scratch.path() / "cold").size(), 1U);
}

TEST(DiskCache, AMakerThatDiesOrThrowsHoldsNobodyUp) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  const std::chrono::hours for_ever(1);
  const auto die = []() -> std::string { _exit(1); };
  const auto refuse = []() -> std::string { fail(Fault::kRuntime, "no kernel"); };
  EXPECT_FALSE(holds_in_child([&] { return cache.read_or_make("key", die).empty(); }));
  EXPECT_TRUE(fails(Fault::kRuntime, {"no kernel"}, [&] { cache.read_or_make("key", refuse, for_ever); }));
  EXPECT_EQ(cache.read_or_make("key", [] { return "value"s; }, for_ever), "value");
  EXPECT_EQ(files_in(scratch.path()).size(), 1U);
}

TEST(DiskCache, AMakerThatStallsIsPassed) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  const auto stall_for_another = [&] {
    const auto another = [&] {
      return cache.read_or_make("key", [] { return "second"s; }, std::chrono::milliseconds(20));
    };
    return "after the " + std::async(std::launch::async, another).get();
  };
  EXPECT_EQ(cache.read_or_make("key", stall_for_another), "after the second");
}

TEST(DiskCache, TheFolderFollowsTheEnvironment) {
  const auto folder = [](const std::optional<std::string>& own, const std::optional<std::string>& caches,
                         const std::optional<std::string>& home) {
    const ScopedVariable first("NARROWGAUGE_CACHE_DIR", own);
    const ScopedVariable second("XDG_CACHE_HOME", caches);
    const ScopedVariable third("HOME", home);
    return DiskCache::default_folder();
  };
  EXPECT_EQ(folder("/own", "/caches", "/home"), "/own");
  EXPECT_EQ(folder({}, "/caches", "/home"), "/caches/narrowgauge");
  EXPECT_EQ(folder({}, "", "/home"), "/home/.cache/narrowgauge");
  EXPECT_EQ(folder("", "/caches", "/home"), "");
  EXPECT_EQ(folder({}, {}, {}), "");
  EXPECT_EQ(folder({}, {}, ""), "");
}

}  // namespace
}  // namespace ng::cuda
