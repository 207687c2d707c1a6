#include "runtime/cuda/disk_cache.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <future>
#include <random>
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

std::string random_bytes(std::mt19937& random, size_t most) {
  constexpr std::string_view kMeaningful("\n\0{} 0f", 7);
  std::string bytes(random() % (most + 1), '\0');
  for (char& byte : bytes)
    byte = random() % 2 == 0 ? kMeaningful[random() % kMeaningful.size()] : static_cast<char>(random());
  return bytes;
}

// Replaces a stretch with nothing, noise, or a stretch of `donor`.
void mutate(std::mt19937& random, std::string& entry, const std::string& donor) {
  const size_t first = random() % (entry.size() + 1);
  const size_t length = random() % 4 == 0 ? std::string::npos : random() % 20;
  const std::array<std::string, 4> patches{"", random_bytes(random, 20),
                                           donor.substr(std::min(first, donor.size()), length),
                                           entry.substr(random() % (entry.size() + 1), random() % 64)};
  entry.replace(first, length, patches.at(random() % patches.size()));
}

TEST(DiskCache, AFuzzedEntryIsAMissOrAValueThatWasWritten) {
  std::mt19937 random(1);
  int misses = 0;
  for (int round = 0; round < 100; ++round) {
    const ScratchFolder scratch;
    const DiskCache cache(scratch.path());
    const std::string key = random_bytes(random, 40);
    const std::array values{random_bytes(random, 100), random_bytes(random, 100)};
    cache.write(key, values[1]);
    const fs::path path = files_in(scratch.path()).at(0);
    const std::string donor = read_file(path);
    cache.write(key, values[0]);
    const std::string sound = read_file(path);
    for (int trial = 0; trial < 30; ++trial) {
      std::string entry = sound;
      for (auto count = 1 + random() % 3; count > 0; --count) mutate(random, entry, donor);
      fs::remove(path);  // Some file systems flush a file that is overwritten.
      write_file(path, entry);
      std::optional<std::string> expected;
      if (entry == sound || entry == donor) expected = values.at(entry == sound ? 0 : 1);
      ASSERT_EQ(cache.read(key), expected) << testing::PrintToString(entry);
      misses += expected ? 0 : 1;
    }
    write_file(path, random_bytes(random, 300));
    EXPECT_EQ(cache.read_or_make(key, [&] { return values[0]; }), values[0]);
    EXPECT_EQ(read_file(path), sound);
  }
  EXPECT_GT(misses, 2000);
}

TEST(DiskCache, AHugeFileOrAPipeInAnEntrysPlaceIsNotRead) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path());
  cache.write("key", "value");
  const fs::path path = files_in(scratch.path()).at(0);
  fs::resize_file(path, uintmax_t{1} << 38);  // A hole, which takes no room.
  EXPECT_EQ(cache.read("key"), std::nullopt);
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_EQ(cache.read_or_make("key", [] { return "again"s; }), "again");
  EXPECT_EQ(cache.read("key"), "again");
}

void age(const fs::path& folder) {
  for (const fs::path& path : files_in(folder))
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(48));
}

TEST(DiskCache, StaysWithinItsCapacityAndKeepsWhatIsInUse) {
  constexpr uintmax_t kCapacity = 160000;
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path(), kCapacity);
  const std::string value(1000, 'x');
  cache.write("in use", value);
  uintmax_t bytes = 0;
  for (int day = 0; day < 20; ++day) {
    age(scratch.path());
    ASSERT_EQ(cache.read("in use"), value) << "on day " << day;
    for (int i = 0; i < 30; ++i) {
      const std::string key = format("kernel {} of day {}", i, day);
      cache.write(key, value);
      ASSERT_EQ(cache.read(key), value);
    }
    bytes = 0;
    for (const fs::path& path : files_in(scratch.path())) bytes += fs::file_size(path);
    ASSERT_LE(bytes, kCapacity);
  }
  EXPECT_GT(bytes, kCapacity / 2);
}

TEST(DiskCache, RemovesWhatDeadProcessesLeftAndNobodyElsesFiles) {
  const ScratchFolder scratch;
  const DiskCache cache(scratch.path(), 16000);
  cache.write("key", "value");
  const fs::path entry = files_in(scratch.path()).at(0);
  const std::string stem = scratch.path() / entry.stem();
  std::vector<fs::path> kept{stem + ".txt", stem + ".draft", stem + "0.kernel", stem + ".kernel.saved"};
  for (const fs::path& path : kept) write_file(path, std::string(2000, 'x'));
  for (const char* ending : {".lock", ".kernel.1-2.draft"}) write_file(stem + ending, "");
  age(scratch.path());
  write_file(kept.emplace_back(stem + ".kernel.3-4.draft"), "being written");
  kept.push_back(entry);
  cache.write("key", "value");
  EXPECT_TRUE(std::ranges::is_permutation(files_in(scratch.path()), kept));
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
