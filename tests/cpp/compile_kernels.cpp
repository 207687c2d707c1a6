// Compiles the kernels for every supported architecture, and fails if the plans leave any of them out.
// `compile_kernels FAMILY` compiles only that family's, and for sm_90 alone. `compile_kernels sm_80 sm_89`
// compiles all for those architectures alone.
#include <algorithm>
#include <atomic>
#include <future>
#include <iostream>
#include <iterator>
#include <map>
#include <regex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "kernel_plans/plans.h"
#include "runtime/cuda/compile_together.h"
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

// The kernels that the plans take from one file, for one architecture.
struct Job {
  Target target;
  std::string file;
  std::vector<std::string> kernels;
};

// An empty `family` stands for all.
std::vector<Job> plan_jobs(int architecture, std::string_view family) {
  Target target = Target::described_gpu(architecture);
  if (architecture == 90)
    target.shared_memory = int64_t{227} << 10;  // Some kernels need more than the least.
  Program program(target);
  for (const auto& [name, plan] : KernelPlans::all()) {
    if (family.empty() || family == name) plan(program);
  }
  require(!program.kernels().empty(), "No family is named {}. See the files in kernel_plans/.", family);
  Program cleared(target);  // Only finishing a program adds the kernel that clears its zeros.
  cleared.zeros(DType::kUInt8, {1});
  cleared.finish();
  std::cout << format("sm_{}: {} kernels\n", architecture, program.kernels().size()) << std::flush;
  std::map<std::string, std::set<std::string>> by_file;
  for (const Program* planned : {&program, &cleared}) {
    for (const auto& kernel : planned->kernels()) by_file[kernel->file()].insert(kernel->name());
  }
  std::vector<Job> jobs;
  jobs.reserve(by_file.size());
  for (const auto& [file, kernels] : by_file)
    jobs.push_back({target, file, {kernels.begin(), kernels.end()}});
  return jobs;
}

void run(const Job& job) {
  const cuda::Module compiled = cuda::compile_together(job.file, job.kernels, job.target);
  for (const std::string& symbol : compiled.symbols) {
    require(compiled.cubin.find(".text." + symbol + '\0') != std::string::npos,
            "The cubin of {} for sm_{} has no code for {}.", job.file, job.target.architecture, symbol);
  }
}

// Returns the files and functions that it reached.
std::set<std::string> compile(const std::vector<int>& architectures, std::string_view family = "") {
  std::vector<Job> jobs;
  for (const int architecture : architectures)
    std::ranges::move(plan_jobs(architecture, family), std::back_inserter(jobs));

  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::max(1U, std::thread::hardware_concurrency()));
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < jobs.size(); i = next++) run(jobs[i]);
    });
  }
  for (auto& worker : workers) worker.get();

  std::set<std::string> reached;
  for (const Job& job : jobs) {
    for (const std::string& kernel : job.kernels) reached.insert({job.file, function_of(kernel)});
  }
  return reached;
}

void compile_all() {
  std::set<std::string> missed = everything_embedded();
  for (const std::string& name : compile({80, 89, 90, 100, 120})) missed.erase(name);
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
      for (int i = 1; i < argc; ++i) ng::compile({std::stoi(std::string(argv[i]).substr(3))});
    } else if (argc > 1) {
      ng::compile({90}, argv[1]);
    } else {
      ng::compile_all();
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
