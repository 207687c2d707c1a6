// RMSNorm and a linear layer in FP8, on the CPU: out = rms_norm(x) * weight^T, checked in double precision.
// docs/c-api.md says how to build and run it.
#include <math.h>
#include <narrowgauge/narrowgauge.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 24, kInputs = 64, kOutputs = 40 };
static const double kEpsilon = 1e-5;

static float x[kTokens][kInputs], gamma_weights[kInputs], weight[kOutputs][kInputs], out[kTokens][kOutputs];
static uint8_t normed_codes[kTokens][kInputs], weight_codes[kOutputs][kInputs];

// A contiguous tensor in host memory.
static DLTensor tensor(void* data, DLDataType dtype, int ndim, int64_t* shape) {
  return (DLTensor){.data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = dtype, .shape = shape};
}

static void check(ng_status status) {
  if (status == NG_OK) return;
  fprintf(stderr, "%s\n", ng_last_error());
  exit(EXIT_FAILURE);
}

static void fill_inputs(void) {
  for (int k = 0; k < kInputs; ++k) {
    gamma_weights[k] = (float)(1 + 0.25 * cos(k));
    for (int i = 0; i < kTokens; ++i) x[i][k] = (float)(3 * sin(i + k * k));
    for (int j = 0; j < kOutputs; ++j) weight[j][k] = (float)(0.02 * cos(j * k + j));
  }
}

// The worst error, as a share of what rounding both factors of every product to E4M3's four bits can cause.
static double worst_error(void) {
  double worst = 0;
  for (int i = 0; i < kTokens; ++i) {
    double squares = 0;
    for (int k = 0; k < kInputs; ++k) squares += (double)x[i][k] * x[i][k];
    for (int j = 0; j < kOutputs; ++j) {
      double exact = 0;
      double magnitude = 0;
      for (int k = 0; k < kInputs; ++k) {
        const double term = x[i][k] / sqrt(squares / kInputs + kEpsilon) * gamma_weights[k] * weight[j][k];
        exact += term;
        magnitude += fabs(term);
      }
      const double share = fabs(out[i][j] - exact) / (magnitude * (pow(1 + 1.0 / 16, 2) - 1));
      if (isnan(share) || share > worst) worst = share;
    }
  }
  return worst;
}

int main(void) {
  fill_inputs();
  const DLDataType f32 = {kDLFloat, 32, 1};
  const DLDataType e4m3 = {kDLFloat8_e4m3fn, 8, 1};
  int64_t x_shape[] = {kTokens, kInputs};
  int64_t gamma_shape[] = {kInputs};
  int64_t weight_shape[] = {kOutputs, kInputs};
  int64_t out_shape[] = {kTokens, kOutputs};
  float scale_invs[2];

  // The norm writes FP8 itself, with a scale that fits its largest value.
  const ng_quantizer current = {.struct_size = sizeof current, .scaling = NG_SCALING_CURRENT};
  const DLTensor input = tensor(x, f32, 2, x_shape);
  const DLTensor gamma = tensor(gamma_weights, f32, 1, gamma_shape);
  const DLTensor a_data = tensor(normed_codes, e4m3, 2, x_shape);
  const DLTensor a_scale = tensor(&scale_invs[0], f32, 0, NULL);
  const ng_output normed = {
      .struct_size = sizeof normed, .quantizer = &current, .rowwise = &a_data, .scale_inv = &a_scale};
  check(ng_rms_norm(&input, &gamma, kEpsilon, NULL, &normed, NULL, NULL));

  const DLTensor wide_weight = tensor(weight, f32, 2, weight_shape);
  const DLTensor b_data = tensor(weight_codes, e4m3, 2, weight_shape);
  const DLTensor b_scale = tensor(&scale_invs[1], f32, 0, NULL);
  const ng_output quantized = {
      .struct_size = sizeof quantized, .quantizer = &current, .rowwise = &b_data, .scale_inv = &b_scale};
  check(ng_quantize(&wide_weight, &quantized, NULL));

  const ng_operand a = {.struct_size = sizeof a, .data = &a_data, .scale_inv = &a_scale};
  const ng_operand b = {.struct_size = sizeof b, .data = &b_data, .scale_inv = &b_scale};
  const DLTensor product = tensor(out, f32, 2, out_shape);
  check(ng_gemm(&a, &b, NULL, &product, NULL));

  const double share = worst_error();
  printf("The worst error is %.2f of the FP8 rounding bound.\n", share);

  // A mistake costs a status and a message, and writes nothing.
  out_shape[1] = kOutputs - 1;
  const ng_status status = ng_gemm(&a, &b, NULL, &product, NULL);
  printf("A wrong shape gives status %d: %s\n", (int)status, ng_last_error());
  return share <= 1 && status == NG_INVALID_ARGUMENT ? EXIT_SUCCESS : EXIT_FAILURE;
}
