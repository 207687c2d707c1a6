"""InferenceParams by itself: its bookkeeping, `step`, and what it refuses."""

import copy
import itertools
import random

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.torch.attention.inference import CacheFullError
from support.decoding import BATCH, CAPACITY, PAGE, all_layouts, batched, both_caches, make_cache


def stored(cache, layer=1):
    """Each sequence's keys and values, found as the documentation says."""
    keys, values = (tensor.cpu() for tensor in cache.cache_manager.cache[layer])
    both = torch.cat([keys, values], dim=-1)
    if cache.is_paged:
        both = both[cache.cache_manager.page_table.cpu()].flatten(1, 2)
    return {key: row[:length] for row, (key, length) in zip(both, cache.sequences.items(), strict=False)}


def append(cache, histories, counts, layout="bshd", layers=(1,)):
    new = {key: torch.randn(count, 2, 16 + cache.head_dim_v) for key, count in counts.items()}
    cache.pre_step(counts)
    x = batched(list(new.values()), layout).to(cache.device)
    returned = [cache.step(layer, x[..., :16], x[..., 16:], layout) for layer in layers]
    return {key: torch.cat([histories.get(key, x[:0]), x]) for key, x in new.items()}, returned[-1]


def assert_holds(cache, histories, layer=1):
    assert list(cache.sequences) == list(histories)
    torch.testing.assert_close(stored(cache, layer), histories, rtol=0, atol=0)


@both_caches
@all_layouts
def test_step_returns_what_transformer_engine_does(device, paged, layout):
    cache = make_cache(device, paged, head_dim_v=8)
    histories, _ = append(cache, {}, {7: 5, 3: 2}, layout)
    histories, (keys, values, cu_q, cu_kv, most, formats) = append(cache, histories, {7: 1, 3: 3, 9: 2}, layout)

    assert_holds(cache, histories)
    leading = (12, PAGE) if paged else (BATCH if layout == "thd" else 3, CAPACITY)
    assert (keys.shape, values.shape) == ((*leading, 2, 16), (*leading, 2, 8))
    assert keys.data_ptr() == cache.cache_manager.cache[1][0].data_ptr()
    assert (cu_q.tolist(), cu_kv.tolist(), most) == ([0, 1, 4, 6, 6], [0, 6, 11, 13, 13], CAPACITY)
    assert formats == {"bshd": "bshd", "sbhd": "sbhd_2bshd", "thd": "thd_2bshd"}[layout]
    assert cache.get_seqlens_pre_step().tolist() == [5, 2, 0, 0]


def test_every_new_order_of_a_contiguous_cache_keeps_its_sequences(device):
    cache = make_cache(device, paged=False)
    for order in itertools.permutations("abcde", BATCH):
        cache.reset()
        histories, _ = append(cache, {}, {"a": 3, "b": 1, "c": 6, "d": 4}, layers=(1, 2))
        histories, _ = append(cache, histories, dict.fromkeys(order, 1), layers=(1, 2))
        assert_holds(cache, histories, 1)
        assert_holds(cache, histories, 2)


@both_caches
def test_a_random_schedule_loses_no_token_and_no_page(device, paged):
    choose, cache, histories, refusals = random.Random(0), make_cache(device, paged), {}, 0
    for _ in range(150):
        counts = {key: choose.randint(0, 12) for key in choose.sample(range(6), choose.randint(1, 5))}
        lengths = [len(histories.get(key, ())) + count for key, count in counts.items()]
        pages = sum(-(-length // PAGE) for length in lengths)
        if len(counts) > BATCH or max(lengths) > CAPACITY or (paged and pages > 12):
            refusals += 1
            with pytest.raises(CacheFullError):
                cache.pre_step(counts)
        else:
            histories, _ = append(cache, histories, counts)
            rejected = {key: choose.randint(0, len(x)) // 2 for key, x in histories.items()}
            cache.rollback(rejected)
            histories = {key: x[: len(x) - rejected[key]] for key, x in histories.items()}
        if histories:
            assert_holds(cache, histories)
        if paged:
            assert len(cache.cache_manager.free_pages) == 12 - sum(-(-len(x) // PAGE) for x in histories.values())
    assert 20 < refusals < 130


TOKENS = torch.zeros(2, 1, 2, 16)


@both_caches
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.pre_step(dict.fromkeys(range(5), 1)), CacheFullError, "has 5 sequences, but max_batch_size is 4"),
        (lambda c: c.pre_step({"x": 1, "a": 7}), CacheFullError, "makes 23 tokens, but max_sequence_length is 22"),
        (lambda c: c.pre_step({"x": 17}), ValueError, r"step_dict\['x'\] is 17, but max_ctx_len is 16"),
        (lambda c: c.pre_step({"a": -1}), ValueError, r"step_dict\['a'\] is -1"),
        (lambda c: c.pre_step({"a": 1.0}), ValueError, r"step_dict\['a'\] is 1.0"),
        (lambda c: c.pre_step([("a", 1)]), TypeError, "step_dict is"),
        (lambda c: c.pre_step({torch.tensor(0): 1}), TypeError, "has a tensor as a sequence id"),
        (lambda c: c.rollback({"a": 1, "z": 1}), ValueError, "has the sequence 'z', which is not in the cache"),
        (lambda c: c.rollback({"a": 1, "b": 3}), ValueError, r"rejected\['b'\] is 3, but that sequence has 2"),
        (lambda c: c.step(1, TOKENS, TOKENS), ValueError, "announced 2 sequences of up to 16 new tokens"),
        (lambda c: c.step(1, TOKENS[0], TOKENS[0], "thd"), ValueError, "announced 18 tokens"),
        (lambda c: c.step(1, TOKENS, TOKENS[..., :8]), ValueError, r"new_v has shape \[2, 1, 2, 8\]"),
        (lambda c: c.step(1, TOKENS, TOKENS, "hbsd"), ValueError, "qkv_format is 'hbsd'"),
        (lambda c: c.step(1, *[TOKENS.repeat(1, 16, 1, 1).half()] * 2), ValueError, "has dtype float16"),
        (lambda c: c.allocate_memory(None), ValueError, "layer_number is None"),
    ],
)
def test_a_refusal_leaves_the_cache_usable(paged, call, error, message):
    cache = make_cache("cpu", paged, max_ctx_len=16)
    histories, _ = append(cache, {}, {"a": 16, "b": 2})
    with pytest.raises(error, match=f"InferenceParams: .*{message}"):
        call(cache)
    histories, _ = append(cache, histories, {"b": 1, "a": 1})
    assert_holds(cache, histories)


def test_pages_that_leave_serve_the_same_step():
    cache = make_cache("cpu", paged=True)
    histories, _ = append(cache, {}, {"a": 22, "b": 22})
    with pytest.raises(CacheFullError, match="need 13 pages of 4 tokens, but total_num_pages is 12"):
        cache.pre_step({"a": 0, "b": 0, "c": 1})
    histories, _ = append(cache, histories, {"c": 21, "b": 0})
    assert_holds(cache, histories)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 4}, "page_size is 4, but is_paged is False"),
        ({"total_num_pages": 4}, "total_num_pages is 4, but is_paged is False"),
        ({"is_paged": True}, "page_size is None"),
        ({"is_paged": True, "page_size": 4, "total_num_pages": 0}, "total_num_pages is 0"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"qkv_format": "bhsd"}, "qkv_format is 'bhsd'"),
        ({"max_batch_size": 0}, "max_batch_size is 0"),
        ({"max_batch_size": 2**16, "max_sequence_length": 2**15}, "max_batch_size is 65536 and max_sequence_length"),
    ],
)
def test_options_that_make_no_sense(options, message):
    sizes = {"max_batch_size": 2, "max_sequence_length": 8, "num_heads_kv": 1, "head_dim_k": 8, "dtype": torch.half}
    with pytest.raises(ValueError, match=f"InferenceParams: {message}"):
        ng.InferenceParams(**sizes | options)


@both_caches
def test_a_copy_goes_its_own_way_and_inference_mode_leaves_no_trace(device, paged):
    with torch.inference_mode():
        cache = make_cache(device, paged)
        shared, _ = append(cache, {}, {"a": 5, "b": 3})
    fork = copy.deepcopy(cache)
    ours, _ = append(cache, shared, {"b": 2, "a": 1})
    theirs, _ = append(fork, shared, {"a": 6})
    assert_holds(cache, ours)
    assert_holds(fork, theirs)
