#include "ops/collective/collective.h"

#include <utility>

#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

// What is only moved goes as bytes, since not every back end knows FP8.
Arguments<Message> describe(Collective collective, const Tensor& given, const Tensor& result, int64_t root) {
  ensure(given.is_contiguous() && result.is_contiguous() && given.dtype == result.dtype,
         "a message is contiguous, and of one type");
  const bool moves = collective == Collective::kAllGather || collective == Collective::kBroadcast ||
                     collective == Collective::kAllToAll || collective == Collective::kSendReceive;
  const int64_t unit = moves ? size_of(given.dtype) : 1;
  Arguments<Message> message;
  *message = {.collective = collective,
              .root = root,
              .dtype = moves ? DType::kUInt8 : given.dtype,
              .given_count = given.numel() * unit,
              .result_count = result.numel() * unit};
  message.bind(message->given, given);
  message.bind(message->result, result);
  return message;
}

void start(Program& program, const Ranks& ranks, const Arguments<Message>& message) {
  program.call(message, [carrier = ranks.carrier, target = program.target()](const Message& bound) {
    carrier->start(target, bound);
  });
}

void communicate(Program& program, const Ranks& ranks, Collective collective, const Tensor& given,
                 const Tensor& result) {
  if (result.numel() > 0) start(program, ranks, describe(collective, given, result, 0));
}

Dims with_first(Dims shape, int64_t first) {
  shape.front() = first;
  return shape;
}

}  // namespace

Transfer::Transfer(Program& program, const Ranks& ranks, Collective collective, const Tensor& given,
                   const Tensor& result, int64_t root)
    : Transfer(program, ranks, describe(collective, given, result, root)) {}

Transfer::Transfer(Program& program, const Ranks& ranks, Arguments<Message> message)
    : carrier_(ranks.carrier) {
  if (message->given_count == 0 && message->result_count == 0) return;
  message->asynchronous = true;
  start(program, ranks, message);
  message_ = std::move(message);
}

Transfer Transfer::send_receive(Program& program, const Ranks& ranks, const Tensor& given, int64_t to,
                                const Tensor& result, int64_t from) {
  const Tensor nothing{.dtype = given ? given.dtype : result.dtype, .shape = {0}, .strides = {1}};
  const auto side = [&](const Tensor& tensor) { return tensor && tensor.numel() > 0 ? tensor : nothing; };
  Arguments<Message> message = describe(Collective::kSendReceive, side(given), side(result), to);
  message->source = from;
  return {program, ranks, std::move(message)};
}

// The step names both tensors, which is what keeps their memory from others.
void Transfer::finish(Program& program) {
  if (const auto message = std::exchange(message_, std::nullopt))
    program.call(*message, [carrier = carrier_](const Message& bound) { carrier->wait(bound); });
}

Tensor all_gather(Program& program, const Ranks& ranks, const Tensor& part) {
  Tensor whole = program.temporary(part.dtype, with_first(part.shape, part.size(0) * ranks.size));
  communicate(program, ranks, Collective::kAllGather, dense(program, part), whole);
  return whole;
}

Tensor reduce_scatter(Program& program, const Ranks& ranks, const Tensor& whole) {
  Tensor part = program.temporary(whole.dtype, with_first(whole.shape, whole.size(0) / ranks.size));
  communicate(program, ranks, Collective::kReduceScatter, dense(program, whole), part);
  return part;
}

void sum_across(Program& program, const Ranks& ranks, const Tensor& terms) {
  communicate(program, ranks, Collective::kSum, terms, terms);
}

// As integers they have the same order, with NaN on top, whatever a back end's maximum makes of one.
void max_across(Program& program, const Ranks& ranks, const Tensor& magnitudes) {
  const Tensor bits = magnitudes.overlay(0, DType::kInt32, magnitudes.shape);
  communicate(program, ranks, Collective::kMax, bits, bits);
}

void compare_shapes(Program& program, std::string_view op, std::string_view name, const Ranks& ranks,
                    const Dims& shape) {
  program.add(
      {}, [carrier = ranks.carrier, target = program.target(), op = std::string(op), name = std::string(name),
           shape](void** /*arguments*/, Stream /*stream*/) { carrier->compare(target, op, name, shape); });
}

Dims gathered_shape(Program& program, std::string_view op, std::string_view name, const Ranks& ranks,
                    Dims shape) {
  compare_shapes(program, op, name, ranks, shape);
  shape.front() *= ranks.size;
  return shape;
}

Dims scattered_shape(std::string_view op, std::string_view name, const Ranks& ranks, Dims shape) {
  require(shape.front() % ranks.size == 0,
          "{}: {} has shape {}, whose first axis does not divide among the {} ranks. Pad it to a multiple of "
          "{}.",
          op, name, shape, ranks.size, ranks.size);
  shape.front() /= ranks.size;
  return shape;
}

}  // namespace ng::ops
