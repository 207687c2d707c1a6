#include "narrowgauge/fft_conv.h"

#include "c_api/filter.h"
#include "ops/fft_conv/fft_conv.h"
#include "ops/fft_conv/packed.h"

using namespace ng;
using namespace ng::c_api;

namespace {

using enum ops::FftConvKind;

ng_status forward(const char* op, ops::FftConvKind kind, const DLTensor* x, const DLTensor* weight,
                  ng_tap_order tap_order, const DLTensor* y, ng_stream stream) {
  return run(op, stream, [&](Call& call) {
    const ops::TapOrder order = read_tap_order(call, tap_order);
    const ops::FftConv problem{call.input("x", x), ops::in_fir_order(call.input("weight", weight), order),
                               kind};
    ops::fft_conv(call.program(), op, problem, call.output("y", y));
  });
}

ng_status backward(const char* op, ops::FftConvKind kind, const DLTensor* grad_y, const DLTensor* x,
                   const DLTensor* weight, ng_tap_order tap_order, const DLTensor* grad_x,
                   const DLTensor* grad_weight, ng_stream stream) {
  return run(op, stream, [&](Call& call) {
    const ops::TapOrder order = read_tap_order(call, tap_order);
    const ops::FftConv problem{call.input("x", x), ops::in_fir_order(call.input("weight", weight), order),
                               kind};
    ops::fft_conv_backward(call.program(), op, problem, call.input("grad_y", grad_y),
                           call.optional_output("grad_x", grad_x),
                           ops::in_fir_order(call.optional_output("grad_weight", grad_weight), order));
  });
}

ops::PackedFftConv read_packed(Call& call, const DLTensor* x, const DLTensor* weight,
                               const DLTensor* cu_seqlens, int64_t max_seqlen, ops::TapOrder order) {
  return {call.input("x", x), ops::in_fir_order(call.input("weight", weight), order),
          call.input("cu_seqlens", cu_seqlens), max_seqlen == 0 ? std::nullopt : std::optional(max_seqlen)};
}

}  // namespace

ng_status ng_fft_causal_conv1d(const DLTensor* x, const DLTensor* weight, ng_tap_order tap_order,
                               const DLTensor* y, ng_stream stream) {
  return forward(__func__, kCausal, x, weight, tap_order, y, stream);
}

ng_status ng_fft_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                        ng_tap_order tap_order, const DLTensor* grad_x,
                                        const DLTensor* grad_weight, ng_stream stream) {
  return backward(__func__, kCausal, grad_y, x, weight, tap_order, grad_x, grad_weight, stream);
}

ng_status ng_packed_fft_causal_conv1d(const DLTensor* x, const DLTensor* weight, const DLTensor* cu_seqlens,
                                      int64_t max_seqlen, ng_tap_order tap_order, const DLTensor* y,
                                      ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::PackedFftConv problem =
        read_packed(call, x, weight, cu_seqlens, max_seqlen, read_tap_order(call, tap_order));
    ops::packed_fft_conv(call.program(), call.op(), problem, call.output("y", y));
  });
}

ng_status ng_packed_fft_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* x,
                                               const DLTensor* weight, const DLTensor* cu_seqlens,
                                               int64_t max_seqlen, ng_tap_order tap_order,
                                               const DLTensor* grad_x, const DLTensor* grad_weight,
                                               ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::TapOrder order = read_tap_order(call, tap_order);
    const ops::PackedFftConv problem = read_packed(call, x, weight, cu_seqlens, max_seqlen, order);
    ops::packed_fft_conv_backward(call.program(), call.op(), problem, call.input("grad_y", grad_y),
                                  call.optional_output("grad_x", grad_x),
                                  ops::in_fir_order(call.optional_output("grad_weight", grad_weight), order));
  });
}

ng_status ng_fft_conv1d(const DLTensor* x, const DLTensor* weight, const DLTensor* y, ng_stream stream) {
  return forward(__func__, kCentred, x, weight, NG_TAP_ORDER_FIR, y, stream);
}

ng_status ng_fft_conv1d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                 const DLTensor* grad_x, const DLTensor* grad_weight, ng_stream stream) {
  return backward(__func__, kCentred, grad_y, x, weight, NG_TAP_ORDER_FIR, grad_x, grad_weight, stream);
}

ng_status ng_fft_conv2d(const DLTensor* x, const DLTensor* weight, const DLTensor* y, ng_stream stream) {
  return forward(__func__, kCentred2d, x, weight, NG_TAP_ORDER_FIR, y, stream);
}

ng_status ng_fft_conv2d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                 const DLTensor* grad_x, const DLTensor* grad_weight, ng_stream stream) {
  return backward(__func__, kCentred2d, grad_y, x, weight, NG_TAP_ORDER_FIR, grad_x, grad_weight, stream);
}
