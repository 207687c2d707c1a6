#include "runtime/cuda/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <vector>

#include "core/error.h"
#include "runtime/cuda/compile_together.h"
#include "runtime/cuda/disk_cache.h"
#include "runtime/cuda/sources.h"
#include "runtime/cuda/toolkit.h"

namespace ng::cuda {
namespace {

struct Nvrtc {
  ToolkitLibrary library = ToolkitLibrary::open(Component::kNvrtc);
  NG_IMPORT(nvrtcGetNumSupportedArchs);
  NG_IMPORT(nvrtcGetSupportedArchs);
  NG_IMPORT(nvrtcGetErrorString);
  NG_IMPORT(nvrtcCreateProgram);
  NG_IMPORT(nvrtcDestroyProgram);
  NG_IMPORT(nvrtcAddNameExpression);
  NG_IMPORT(nvrtcCompileProgram);
  NG_IMPORT(nvrtcGetProgramLogSize);
  NG_IMPORT(nvrtcGetProgramLog);
  NG_IMPORT(nvrtcGetLoweredName);
  NG_IMPORT(nvrtcGetCUBINSize);
  NG_IMPORT(nvrtcGetCUBIN);
  std::string version = library.info().version;

  Nvrtc() {
    // NVRTC opens its companion by name alone, which fails in a wheel's folder unless it is loaded already.
    const auto folder = std::filesystem::path(library.path()).parent_path();
    dlopen((folder / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_LAZY | RTLD_LOCAL);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS)
    fail(Fault::kRuntime, "NVRTC failed: {}.", nvrtc().nvrtcGetErrorString(result));
}

using Options = std::array<std::string, 4>;

Options options_for(const Target& target) {
  // Hopper's wgmma needs the architecture-specific target.
  return {format("--gpu-architecture=sm_{}{}", target.architecture, target.architecture == 90 ? "a" : ""),
          format("-DNG_CAPABILITY={}", target.capability), "--std=c++20",
          "--device-as-default-execution-space"};
}

std::string listed(std::span<const std::string> kernels) {
  std::string list;
  for (const std::string& kernel : kernels) list += (list.empty() ? "" : "; ") + kernel;
  return list;
}

// Returns a cache entry: a line for each kernel's symbol, and then the cubin.
std::string run_nvrtc(const std::string& file, std::span<const std::string> kernels, const Options& options) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> texts;
  std::vector<const char*> paths;
  for (const Source& source : embedded_sources()) {
    texts.push_back(source.text);
    paths.push_back(source.path);
  }
  nvrtcProgram program = nullptr;
  check(api.nvrtcCreateProgram(&program, format("#include \"{}\"\n", file).c_str(), "kernel.cu",
                               static_cast<int>(texts.size()), texts.data(), paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program,
                                                                               api.nvrtcDestroyProgram);
  for (const std::string& kernel : kernels) check(api.nvrtcAddNameExpression(program, kernel.c_str()));

  std::vector<const char*> flags;
  for (const std::string& option : options) flags.push_back(option.c_str());
  const nvrtcResult result = api.nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
  size_t size = 0;
  if (result != NVRTC_SUCCESS) {
    check(api.nvrtcGetProgramLogSize(program, &size));
    std::vector<char> log(size + 1);
    check(api.nvrtcGetProgramLog(program, log.data()));
    fail(Fault::kRuntime, "NVRTC {} could not compile {} with {}.\n{}", api.version, listed(kernels),
         options[0], log.data());
  }
  std::string symbols;
  for (const std::string& kernel : kernels) {
    const char* symbol = nullptr;
    check(api.nvrtcGetLoweredName(program, kernel.c_str(), &symbol));
    symbols += format("{}\n", symbol);
  }
  check(api.nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  check(api.nvrtcGetCUBIN(program, cubin.data()));
  return symbols + cubin;
}

// Appends the digests of a source and of all that it includes, so that no other file's change spoils a cache
// entry.
void append_digests(std::string_view path, std::string& key) {
  const std::span<const Source> sources = embedded_sources();
  const auto source = std::ranges::find(sources, path, &Source::path);
  if (source == sources.end() || key.find(source->digest) != std::string::npos) return;
  key += format(" {}", source->digest);
  constexpr std::string_view kInclude = "#include \"";
  const std::string_view text = source->text;
  for (size_t at = text.find(kInclude); at != std::string_view::npos; at = text.find(kInclude, at)) {
    at += kInclude.size();
    append_digests(text.substr(at, text.find('"', at) - at), key);
  }
}

}  // namespace

void check_compiler(int architecture) {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(nvrtc().nvrtcGetSupportedArchs(known.data()));
  const ToolkitLibrary& library = nvrtc().library;
  if (std::ranges::find(known, architecture) == known.end())
    fail(Fault::kMissingLibrary, "{}", library.too_old(format("it cannot compile for sm_{}", architecture)));
  // 12.8 takes the process down on the longest FP16 Toeplitz kernels.
  if (architecture >= 120 && library.version() < Version{12, 9}) {
    fail(Fault::kMissingLibrary, "{}",
         library.too_old(format("it crashes on kernels for sm_{}, which needs 12.9", architecture)));
  }
}

Module compile_together(const std::string& file, std::span<const std::string> kernels, const Target& target) {
  const Options options = options_for(target);
  std::string key = format("{} {} nvrtc-{}", listed(kernels), file, nvrtc().version);
  append_digests(file, key);
  for (const std::string& option : options) key += ' ' + option;

  const std::string entry = DiskCache(DiskCache::default_folder()).read_or_make(key, [&] {
    check_compiler(target.architecture);
    return run_nvrtc(file, kernels, options);
  });
  Module compiled;
  size_t start = 0;
  while (compiled.symbols.size() < kernels.size()) {
    const size_t end = entry.find('\n', start);
    compiled.symbols.push_back(entry.substr(start, end - start));
    start = end + 1;
  }
  compiled.cubin = entry.substr(start);
  return compiled;
}

Binary compile(const std::string& file, const std::string& kernel, const Target& target) {
  Module compiled = compile_together(file, {&kernel, 1}, target);
  return {std::move(compiled.symbols[0]), std::move(compiled.cubin)};
}

LibraryInfo nvrtc_info() { return nvrtc().library.info(); }

}  // namespace ng::cuda
