// One call of the C API: it takes in the caller's structs and tensors, plans a program and runs it once.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "c_api/status.h"
#include "c_api/structs.h"
#include "core/checks.h"
#include "runtime/program.h"

namespace ng::c_api {

class Call {
 public:
  explicit Call(const char* op) : op_(op) {}

  const char* op() const { return op_; }
  // It is planned for the device of the first tensor that was declared, or for the CPU if none was.
  Program& program();

  // These declare the caller's tensors. The optional ones turn NULL into an absent tensor.
  Tensor input(std::string_view name, const DLTensor* tensor);
  Tensor output(std::string_view name, const DLTensor* tensor);
  Tensor optional_input(std::string_view name, const DLTensor* tensor);
  Tensor optional_output(std::string_view name, const DLTensor* tensor);

  // The caller's struct, with zero in the members that it lacks. An optional one that is NULL lacks them all.
  template <class Struct>
  Struct read(std::string_view name, const Struct* given) const {
    require_pointer(name, given);
    return read_optional(name, given);
  }
  template <class Struct>
  Struct read_optional(std::string_view name, const Struct* given) const {
    static_assert(kFirstSize<Struct> > 0);
    Struct result{};
    if (given != nullptr) copy_struct(op_, name, given, kFirstSize<Struct>, &result, sizeof(result));
    return result;
  }

  void require_pointer(std::string_view name, const void* pointer) const;
  bool flag(std::string_view name, int64_t value) const;
  void require_unused(int32_t reserved) const;
  // Checks that an enum's value is that of one of the constants `prefix`*, which end at `last`.
  int32_t choice(std::string_view name, int32_t value, std::string_view prefix, int32_t last) const;

  void run(ng_stream stream);

 private:
  // Memory that an argument is certain to occupy.
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    bool written;
    std::string name;
  };

  Tensor declare(std::string_view name, const DLTensor* tensor, bool written);
  void check_overlaps();

  const char* op_;
  std::optional<Program> program_;
  std::vector<void*> slots_;
  std::vector<Extent> extents_;
};

// The body of the entry `op`: plan(call), and then the run.
template <class Plan>
ng_status run(const char* op, ng_stream stream, Plan plan) {
  return guarded(op, [&] {
    Call call(op);
    plan(call);
    call.run(stream);
  });
}

}  // namespace ng::c_api
