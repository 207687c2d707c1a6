#include "ops/gemm/cublas.h"

#include <cublasLt.h>

#include <limits>
#include <mutex>

#include "ops/gemm/gemm.h"
#include "runtime/cache.h"
#include "runtime/cuda/toolkit.h"
#include "runtime/immortal.h"

namespace ng::ops {
namespace cublas {
namespace {

struct Api {
  cuda::ToolkitLibrary library = cuda::ToolkitLibrary::open(cuda::Component::kCublasLt);
  NG_IMPORT(cublasLtGetStatusString);
  NG_IMPORT(cublasLtCreate);
  NG_IMPORT(cublasLtMatmulDescInit_internal);
  NG_IMPORT(cublasLtMatmulDescSetAttribute);
  NG_IMPORT(cublasLtMatrixLayoutInit_internal);
  NG_IMPORT(cublasLtMatmulPreferenceInit_internal);
  NG_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  NG_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  NG_IMPORT(cublasLtMatmul);
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(Fault::kRuntime, "cuBLASLt failed to {}: {}.", action, api().cublasLtGetStatusString(status));
}

// The device's context must be current. Threads and streams can share a handle.
cublasLtHandle_t handle_of(int device) {
  static auto& handles = immortal<Cache<cublasLtHandle_t>>(std::numeric_limits<size_t>::max());
  return *handles.get(std::to_string(device), [] {
    auto handle = std::make_shared<cublasLtHandle_t>();
    check(api().cublasLtCreate(handle.get()), "start");
    return handle;
  });
}

cudaDataType_t cuda_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return CUDA_R_16F;
    case DType::kBFloat16:
      return CUDA_R_16BF;
    case DType::kE4M3:
      return CUDA_R_8F_E4M3;
    case DType::kE5M2:
      return CUDA_R_8F_E5M2;
    case DType::kUInt8:
      return CUDA_R_4F_E2M1;
    default:
      return CUDA_R_32F;
  }
}

cublasLtMatmulMatrixScale_t scale_mode(Blocks blocks) {
  switch (blocks) {
    case Blocks::kFp8Runs:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case Blocks::kFp8Squares:
      return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    case Blocks::kMx:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
    case Blocks::kNvfp4:
      return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    default:
      return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  }
}

// The self-check meets this first, and so the portable path runs instead.
void require_scale_mode(Blocks blocks) {
  const cuda::Version least{12, blocks == Blocks::kMx || blocks == Blocks::kNvfp4 ? 8 : 9};
  if (api().library.version() >= least) return;
  fail(Fault::kRuntime, "{}", api().library.too_old(format("these blocks need {}", least)));
}

std::string describe(const Product& p) {
  std::string text = format("{}x{}x{} on device {}", p.m, p.n, p.k, p.device);
  for (const Matrix& matrix : {p.a, p.b, p.addend, p.out}) {
    text += format(", {}{} stride {} align {} blocks {}", matrix.dtype, matrix.transposed ? "^T" : "",
                   matrix.leading_dimension, matrix.alignment, static_cast<int>(matrix.blocks));
  }
  return text + format(", bias {}, addend {}, device factors {}, fast {}, tf32 {}", p.has_bias, p.has_addend,
                       p.device_factors, p.fast_accumulation, p.tf32);
}

// A workspace of a few bytes is a counter of tiles. It balances the load, but the memset that clears it costs
// 4 us in a graph, which a short product does not win back.
bool is_better_without_counter(const Product& p, size_t workspace_bytes) {
  constexpr size_t kMostCounterBytes = 16;
  constexpr double kMostTerms = 5e10;
  const double terms = static_cast<double>(p.m * p.n) * static_cast<double>(p.k);
  return workspace_bytes > 0 && workspace_bytes <= kMostCounterBytes && terms <= kMostTerms;
}

// cuBLASLt is column-major, so it computes out^T = b * a^T: its A is our b, and its B our a.
class Plan {
 public:
  explicit Plan(const Product& product) : product_(product) {}

  void run(const Pointers& p, Stream stream) {
    const std::scoped_lock lock(mutex_);  // The descriptor holds this call's pointers.
    if (handle_ == nullptr) describe_product();
    if (product_.has_bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    if (!is_wide(product_.a.dtype)) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, p.b_scale_inv);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, p.a_scale_inv);
    }
    if (handle_ == nullptr) choose_algorithm();
    const float one = 1.0F;
    const float beta = product_.has_addend ? 1.0F : 0.0F;
    check(
        api().cublasLtMatmul(handle_, &operation_, product_.device_factors ? p.alpha : &one, p.b, &b_, p.a,
                             &a_, product_.device_factors ? p.beta : &beta, p.addend, &addend_, p.out, &out_,
                             &algorithm_, p.workspace, workspace_bytes_, static_cast<cudaStream_t>(stream)),
        "multiply");
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    check(api().cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value),
                                               sizeof(Value)),
          "describe a product");
  }

  static void lay_out(cublasLtMatrixLayoutOpaque_t& layout, const Matrix& matrix, int64_t rows,
                      int64_t cols) {
    if (matrix.transposed) std::swap(rows, cols);
    check(api().cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout), cuda_type(matrix.dtype), cols,
                                                  rows, matrix.leading_dimension),
          "describe a matrix");
  }

  void describe_product() {
    const Product& p = product_;
    check(api().cublasLtMatmulDescInit_internal(&operation_, sizeof(operation_),
                                                p.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                                CUDA_R_32F),
          "describe a product");
    set(CUBLASLT_MATMUL_DESC_TRANSA, p.b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (p.has_bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (p.device_factors) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    if (p.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    if (p.a.blocks != Blocks::kNone) {
      require_scale_mode(p.a.blocks);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(p.b.blocks));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(p.a.blocks));
    }
    lay_out(a_, p.a, p.m, p.k);
    lay_out(b_, p.b, p.n, p.k);
    lay_out(addend_, p.addend, p.m, p.n);
    lay_out(out_, p.out, p.m, p.n);
  }

  void choose_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(api().cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference)), "describe a search");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(api().cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
            "describe a search");
    };
    // A split sum is joined in FP32, never in the type of the result.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<uint32_t>(product_.b.alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<uint32_t>(product_.a.alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<uint32_t>(product_.addend.alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<uint32_t>(product_.out.alignment));

    cublasLtHandle_t handle = handle_of(product_.device);
    const auto search = [&](uint64_t workspace_bytes, cublasLtMatmulHeuristicResult_t& result) {
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
      int found = 0;
      const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
          handle, &operation_, &b_, &a_, &addend_, &out_, &preference, 1, &result, &found);
      return status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status;
    };
    cublasLtMatmulHeuristicResult_t best{};
    check(search(workspace_bytes_, best), "find an algorithm for " + describe(product_));
    if (cublasLtMatmulHeuristicResult_t plain{}; is_better_without_counter(product_, best.workspaceSize) &&
                                                 search(0, plain) == CUBLAS_STATUS_SUCCESS) {
      best = plain;
      workspace_bytes_ = 0;
    }
    algorithm_ = best.algo;
    handle_ = handle;
  }

  Product product_;
  uint64_t workspace_bytes_ = kWorkspaceBytes;
  std::mutex mutex_;
  cublasLtHandle_t handle_ = nullptr;  // Null until an algorithm is chosen.
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_{};
  cublasLtMatrixLayoutOpaque_t b_{};
  cublasLtMatrixLayoutOpaque_t addend_{};
  cublasLtMatrixLayoutOpaque_t out_{};
  cublasLtMatmulAlgo_t algorithm_{};
};

}  // namespace

std::function<void(const Pointers&, Stream)> plan(const Product& product) {
  static Cache<Plan> plans(4096);
  return [plan = plans.get(describe(product), [&] { return std::make_shared<Plan>(product); })](
             const Pointers& pointers, Stream stream) { plan->run(pointers, stream); };
}

}  // namespace cublas

LibraryInfo cublas_info() { return cublas::api().library.info(); }

}  // namespace ng::ops
