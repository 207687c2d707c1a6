// Compiles the kernels for every supported architecture, and fails if the plans leave any of them out.
// `compile_kernels FAMILY` compiles only that family's, and for sm_90 alone. `compile_kernels sm_80 sm_89`
// compiles all for those architectures alone.
#include <chrono>
#include <iostream>
#include <regex>
#include <set>
#include <string>

#include "kernel_plans/plans.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/kernel.h"
#include "runtime/cuda/sources.h"

namespace ng {
namespace {

// The path of each .cu file, and the name of each __global__ function.
std::set<std::string> everything_embedded() {
  // The first name before a parenthesis, once attributes such as __launch_bounds__(...) are passed.
  const std::regex kernel(R"(__global__\s+void\s+(?:__\w+\((?:[^()]|\([^()]*\))*\)\s+)*(\w+)\(|__global__)");
  std::set<std::string> names;
  for (const cuda::Source& source : cuda::embedded_sources()) {
    const std::string_view text = source.text;
    if (std::string_view(source.path).ends_with(".cu")) names.insert(source.path);
    for (std::cregex_iterator match(text.begin(), text.end(), kernel), end; match != end; ++match) {
      require((*match)[1].matched, "{} declares a kernel in a form that this program cannot read.",
              source.path);
      names.insert(match->str(1));
    }
  }
  return names;
}

// "ng::copy<float, ...>" gives "copy".
std::string function_of(const std::string& instance) {
  const std::string qualified = instance.substr(0, instance.find('<'));
  return qualified.substr(qualified.rfind(':') + 1);
}

// Returns the files and functions that it reached. An empty `family` stands for all.
std::set<std::string> compile(int architecture, std::string_view family) {
  const auto start = std::chrono::steady_clock::now();
  Target target = Target::described_gpu(architecture);
  if (architecture == 90)
    target.shared_memory = int64_t{227} << 10;  // Some kernels need more than the least.
  Program program(target);
  for (const auto& [name, plan] : KernelPlans::all()) {
    if (family.empty() || family == name) plan(program);
  }
  program.finish();
  require(!program.kernels().empty(), "No family is named {}. See the files in kernel_plans/.", family);
  std::set<std::string> reached;
  for (const auto& kernel : program.kernels()) {
    ensure(!kernel->binary().cubin.empty(), "a finished program's kernels are compiled");
    reached.insert({kernel->file(), function_of(kernel->name())});
  }
  const auto seconds = (std::chrono::steady_clock::now() - start) / std::chrono::seconds(1);
  std::cout << format("sm_{}: {} kernels in {} s\n", architecture, program.kernels().size(), seconds)
            << std::flush;
  return reached;
}

void compile_all() {
  std::set<std::string> missed = everything_embedded();
  for (const int architecture : {80, 89, 90, 100, 120}) {
    for (const std::string& name : compile(architecture, "")) missed.erase(name);
  }
  std::string list;
  for (const std::string& name : missed) list += format("\n  {}", name);
  require(missed.empty(), "These were never compiled. Plan an op that uses each in kernel_plans/:{}", list);
}

}  // namespace
}  // namespace ng

int main(int argc, char* const* argv) {
  try {
    if (argc > 1 && std::string_view(argv[1]).starts_with("sm_")) {
      std::cout << "NVRTC " << ng::cuda::nvrtc_info().version << '\n';
      for (int i = 1; i < argc; ++i) ng::compile(std::stoi(std::string(argv[i]).substr(3)), "");
    } else if (argc > 1) {
      ng::compile(90, argv[1]);
    } else {
      ng::compile_all();
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
