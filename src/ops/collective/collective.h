// Collectives as steps of a program. Every rank must plan the same ones, in the same order.
#pragma once

#include <optional>
#include <string_view>

#include "ops/collective/ranks.h"
#include "runtime/program.h"

namespace ng::ops {

// A collective that runs beside the steps which are planned before finish(). Its tensors are contiguous, and
// their memory is not reused until then.
class Transfer {
 public:
  Transfer() = default;
  Transfer(Program& program, const Ranks& ranks, Collective collective, const Tensor& given,
           const Tensor& result, int64_t root = 0);

  // Sends `given` to rank `to`, and fills `result` from rank `from`. A side that is absent or empty is left
  // out, and a rank that has neither need not plan it. Two ranks plan the messages between them in one order.
  static Transfer send_receive(Program& program, const Ranks& ranks, const Tensor& given, int64_t to,
                               const Tensor& result, int64_t from);

  // Does nothing the second time.
  void finish(Program& program);

 private:
  Transfer(Program& program, const Ranks& ranks, Arguments<Message> message);

  std::shared_ptr<const Carrier> carrier_;
  std::optional<Arguments<Message>> message_;
};

// These return a new tensor. The ranks' parts lie along the first axis.
Tensor all_gather(Program& program, const Ranks& ranks, const Tensor& part);
Tensor reduce_scatter(Program& program, const Ranks& ranks, const Tensor& whole);

// These work in place, on a contiguous tensor.
void sum_across(Program& program, const Ranks& ranks, const Tensor& terms);
// For FP32 values that are not negative. A NaN wins.
void max_across(Program& program, const Ranks& ranks, const Tensor& magnitudes);

// Plans a step that may throw, on every rank, if their tensors of this name differ in shape.
void compare_shapes(Program& program, std::string_view op, std::string_view name, const Ranks& ranks,
                    const Dims& shape);

// The shapes that all_gather() and reduce_scatter() give, for a caller's tensor. `op` and `name` are for
// messages. The first also compares the ranks' shapes.
Dims gathered_shape(Program& program, std::string_view op, std::string_view name, const Ranks& ranks,
                    Dims shape);
Dims scattered_shape(std::string_view op, std::string_view name, const Ranks& ranks, Dims shape);

}  // namespace ng::ops
