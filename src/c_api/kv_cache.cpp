#include "ops/kv_cache/kv_cache.h"

#include "c_api/call.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_kv_cache_append(const DLTensor* key, const DLTensor* value, const DLTensor* cu_new_seqlens,
                             const DLTensor* cu_seqlens, const ng_kv_cache_options* options,
                             const DLTensor* key_cache, const DLTensor* value_cache, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto given = call.read_optional("options", options);
    const ops::NewTokens tokens{
        call.input("key", key), call.input("value", value), call.input("cu_new_seqlens", cu_new_seqlens),
        call.input("cu_seqlens", cu_seqlens), call.optional_input("options.starts", given.starts)};
    const ops::KvCache cache{call.output("key_cache", key_cache), call.output("value_cache", value_cache),
                             call.optional_input("options.page_table", given.page_table)};
    ops::append_to_cache(call.program(), call.op(), tokens, cache);
  });
}
