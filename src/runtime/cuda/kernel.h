// One instance of a CUDA kernel on one device.
#pragma once

#include <cuda.h>

#include <memory>
#include <span>
#include <string>

#include "runtime/cuda/compiler.h"
#include "runtime/fork.h"

namespace ng::cuda {

struct Geometry {
  unsigned blocks;
  unsigned threads;
  unsigned shared_memory;
  bool early;
};

class Kernel {
 public:
  Kernel(std::string file, std::string name, const Target& target)
      : file_(std::move(file)), name_(std::move(name)), target_(target) {}

  // The process's one Kernel for these arguments. Nothing is compiled yet.
  static std::shared_ptr<Kernel> get(const std::string& file, const std::string& name, const Target& target);
  // Compiles, on several threads, those that are not ready, and loads them if their target has a device.
  static void prepare(std::span<const std::shared_ptr<Kernel>> kernels);

  // The device's context must be current.
  void launch(const Geometry& geometry, void** arguments, void* stream) const;

  const std::string& file() const { return file_; }
  const std::string& name() const { return name_; }
  const Binary& binary() const { return binary_; }

 private:
  void load();

  std::string file_;
  std::string name_;
  Target target_;
  Mutex mutex_;  // Guards the two members below while they are being filled in.
  Binary binary_;
  CUfunction function_ = nullptr;
};

}  // namespace ng::cuda
