// Makes the call that its argument names on GPU 0, and prints the status and the message. No tensor has
// memory, so the driver must be a mock.
#include <narrowgauge/narrowgauge.h>
#include <stdio.h>
#include <string.h>

enum { kSide = 128, kCount = kSide * kSide };

static DLTensor tensor(int ndim, size_t place) {
  static int64_t shape[] = {1, kSide, 1, kSide, kSide};
  static _Alignas(256) uint16_t addresses[3][kCount];
  return (DLTensor){addresses[place], {kDLCUDA, 0}, ndim, {kDLBfloat, 16, 1}, ndim == 2 ? shape + 3 : shape};
}

int main(int argc, char* const* argv) {
  const char* call = argc > 1 ? argv[1] : "";
  const char* text = "";
  const DLTensor x = tensor(2, 0);
  const DLTensor y = tensor(2, 1);
  ng_status status = NG_OK;
  if (strcmp(call, "kernel") == 0) {
    const ng_output output = {.struct_size = sizeof output, .plain = &y};
    status = ng_activate(&x, NG_ACTIVATION_RELU, NULL, &output, NULL);
  } else if (strcmp(call, "gemm") == 0) {
    const ng_operand operand = {.struct_size = sizeof operand, .data = &x};
    status = ng_gemm(&operand, &operand, NULL, &y, NULL);
  } else {
    const DLTensor heads = tensor(4, 2);
    status = ng_attention_backend(&heads, &heads, &heads, NULL, 0, &text);
  }
  printf("%d %s", status, status == NG_OK ? text : ng_last_error());
  return 0;
}
