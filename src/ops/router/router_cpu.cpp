#include <vector>

#include "ops/router/router_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// A team of one.
struct Thread {
  static constexpr int kSize = 1;

  static int member() { return 0; }
  static void sync() {}
  static float sum(float value) { return value; }
  static uint32_t most(uint32_t value) { return value; }
  static int least(int value) { return value; }
  static uint64_t most_among(uint64_t value, int /*members*/) { return value; }
  template <class T>
  static float load(const T* element) {
    return to_float(*element);
  }
  template <class T>
  static void store(T* element, float value) {
    *element = from_float<T>(value);
  }
};

// Calls visit(router, keys) for each token.
template <class Visit>
void for_each_token(const RouterParams& p, Visit visit) {
  cpu::parallel_rows(p.tokens, p.experts, [&](int64_t begin, int64_t end) {
    std::vector<uint32_t> keys(p.experts + p.groups);
    dispatch_float(p.logits.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) > 1) {
        for (int64_t token = begin; token < end; ++token)
          visit(TokenRouter<T, Thread, 0>(p, token), keys.data());
      }
    });
  });
}

}  // namespace

void route_cpu(const RouterParams& p) {
  for_each_token(p, [](const auto& router, uint32_t* keys) { router.forward(keys); });
}

void route_backward_cpu(const RouterParams& p) {
  for_each_token(p, [](const auto& router, uint32_t* /*keys*/) { router.backward(); });
}

}  // namespace ng::ops
