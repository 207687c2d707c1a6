// The compiler and its disk cache together, with the real NVRTC.
#include "runtime/cuda/compiler.h"

#include <sys/stat.h>

#include <set>

#include "runtime/cuda/compile_together.h"
#include "runtime/cuda/kernel.h"
#include "runtime/cuda/sources.h"
#include "runtime/program.h"
#include "support.h"

namespace ng::cuda {
namespace {

constexpr const char* kCacheFolder = "NARROWGAUGE_CACHE_DIR";
constexpr const char* kFile = "ops/reduce/reduce.cu";
constexpr const char* kKernel = "ng::sum_partials<float>";

Binary compile_sample(const Target& target = Target::described_gpu(90)) {
  return compile(kFile, kKernel, target);
}

// Each write makes a new file, so an unchanged inode means that nothing was compiled.
ino_t inode_of(const fs::path& path) {
  struct stat status{};
  ensure(stat(path.c_str(), &status) == 0, "an entry exists");
  return status.st_ino;
}

// Permissions do not bind root. Only for a child process.
bool become_unprivileged() {
  constexpr uid_t kNobody = 65534;
  return geteuid() != 0 || setuid(kNobody) == 0;
}

class Compiler : public testing::Test {
 protected:
  bool gives_the_uncached_binary() const {
    const Binary binary = compile_sample();
    return binary.symbol == uncached_.symbol && binary.cubin == uncached_.cubin;
  }
  const fs::path& folder() const { return scratch_.path(); }

 private:
  static const Binary& uncached() {
    const ScopedVariable off(kCacheFolder, "");
    static const Binary binary = compile_sample();
    return binary;
  }

  const Binary& uncached_ = uncached();
  ScratchFolder scratch_;
  ScopedVariable variable_{kCacheFolder, scratch_.path()};
};

TEST_F(Compiler, GivesAnElfFileThatHoldsTheKernel) {
  const Binary binary = compile_sample();
  EXPECT_EQ(binary.symbol, "_ZN2ng12sum_partialsIfEEvNS_12ReduceParamsE");
  EXPECT_TRUE(binary.cubin.starts_with("\177ELF"));
  EXPECT_NE(binary.cubin.find(".text." + binary.symbol), std::string::npos);
}

TEST_F(Compiler, PutsKernelsThatAreCompiledTogetherInOneCubinAndOneEntry) {
  const std::vector<std::string> kernels{"ng::sum_partials<ng::bf16>", kKernel};
  const Module made = compile_together(kFile, kernels, Target::described_gpu(90));
  EXPECT_EQ(made.symbols, (std::vector<std::string>{"_ZN2ng12sum_partialsINS_4bf16EEEvNS_12ReduceParamsE",
                                                    "_ZN2ng12sum_partialsIfEEvNS_12ReduceParamsE"}));
  EXPECT_TRUE(made.cubin.starts_with("\177ELF"));
  for (const std::string& symbol : made.symbols)
    EXPECT_NE(made.cubin.find(".text." + symbol), std::string::npos);
  EXPECT_EQ(files_in(folder()).size(), 1U);
  EXPECT_TRUE(gives_the_uncached_binary());
}

TEST_F(Compiler, ReadsWhatItCompiledBefore) {
  compile_sample();
  const fs::path entry = files_in(folder()).at(0);
  const ino_t inode = inode_of(entry);
  EXPECT_TRUE(gives_the_uncached_binary());
  EXPECT_EQ(inode_of(entry), inode);
}

TEST_F(Compiler, KeepsKernelsArchitecturesAndCapsApart) {
  Target capped = Target::described_gpu(90);
  capped.capability = 80;
  const Binary binary = compile_sample();
  compile_sample(capped);
  EXPECT_NE(compile_sample(Target::described_gpu(80)).cubin, binary.cubin);
  EXPECT_NE(compile(kFile, "ng::sum_partials<ng::bf16>", Target::described_gpu(90)).symbol, binary.symbol);
  EXPECT_EQ(files_in(folder()).size(), 4U);
}

TEST_F(Compiler, KeysAnEntryByTheSourcesThatItIncludesAndNoOthers) {
  compile_sample();
  const std::string entry = read_file(files_in(folder()).at(0));
  std::set<std::string> keyed;
  for (const Source& source : embedded_sources()) {
    if (entry.find(source.digest) != std::string::npos) keyed.insert(source.path);
  }
  EXPECT_EQ(keyed, (std::set<std::string>{kFile, "ops/reduce/reduce_params.h", "runtime/cuda/overlap.cuh",
                                          "runtime/cuda/reduce.cuh", "runtime/cuda/vectors.cuh",
                                          "core/formats.h", "core/portable.h", "core/traits.h"}));
}

TEST_F(Compiler, ManyProcessesStartAtOnceOnAColdFolder) {
  constexpr int kProcesses = 12;
  const fs::path cold = folder() / "not" / "made" / "yet";
  const ScopedVariable variable(kCacheFolder, cold);
  EXPECT_EQ(successes_in_children(kProcesses, [&](int) { return gives_the_uncached_binary(); }), kProcesses);
  ASSERT_EQ(files_in(cold).size(), 1U);
  const ino_t inode = inode_of(files_in(cold)[0]);
  EXPECT_TRUE(gives_the_uncached_binary());
  EXPECT_EQ(inode_of(files_in(cold)[0]), inode);
}

TEST_F(Compiler, ReplacesADamagedEntry) {
  compile_sample();
  const fs::path path = files_in(folder()).at(0);
  const std::string entry = read_file(path);
  std::string flipped = entry;
  flipped[entry.size() / 2] ^= 0x10;
  for (const std::string& damaged : {flipped, entry.substr(0, entry.size() / 2), std::string()}) {
    write_file(path, damaged);
    EXPECT_TRUE(gives_the_uncached_binary());
    EXPECT_TRUE(read_file(path) == entry);
  }
}

TEST_F(Compiler, WorksWithAReadOnlyFolder) {
  fs::permissions(folder(), static_cast<fs::perms>(0555));
  EXPECT_TRUE(holds_in_child([&] { return become_unprivileged() && gives_the_uncached_binary(); }));
  EXPECT_TRUE(files_in(folder()).empty());
}

TEST_F(Compiler, WorksWithAnEntryOrFolderThatItMayNotRead) {
  compile_sample();
  fs::permissions(files_in(folder()).at(0), fs::perms::none);
  for (const int mode : {0555, 0}) {
    fs::permissions(folder(), static_cast<fs::perms>(mode));
    EXPECT_TRUE(holds_in_child([&] { return become_unprivileged() && gives_the_uncached_binary(); })) << mode;
  }
}

TEST_F(Compiler, WorksWhenTheFolderCannotBeMade) {
  write_file(folder() / "file", "kept");
  fs::create_symlink("loop", folder() / "loop");
  for (const std::string& name :
       {std::string("file"), std::string("file/below"), std::string("loop"), std::string(PATH_MAX, 'x')}) {
    const ScopedVariable variable(kCacheFolder, folder() / name);
    EXPECT_TRUE(gives_the_uncached_binary()) << name.substr(0, 10);
  }
  EXPECT_EQ(read_file(folder() / "file"), "kept");
}

TEST_F(Compiler, AFailureNamesTheKernelAndIsNotCached) {
  EXPECT_TRUE(fails(Fault::kRuntime, {"ng::absent<int>", "sm_90a", "error"},
                    [] { compile(kFile, "ng::absent<int>", Target::described_gpu(90)); }));
  EXPECT_TRUE(fails(Fault::kMissingLibrary, {"cannot compile for sm_990", "--upgrade nvidia-cuda-nvrtc"},
                    [] { compile_sample(Target::described_gpu(990)); }));
  EXPECT_TRUE(files_in(folder()).empty());
}

TEST_F(Compiler, AProgramReportsAFailureFromAnyOfItsThreads) {
  Program program(Target::described_gpu(89));
  program.launch({kFile, kKernel, 1, 32}, {});
  program.launch({kFile, "ng::absent<int>", 1, 32}, {});
  EXPECT_TRUE(fails(Fault::kRuntime, {"ng::absent<int>"}, [&] { program.finish(); }));
  EXPECT_FALSE(program.kernels()[0]->binary().cubin.empty());
}

}  // namespace
}  // namespace ng::cuda
