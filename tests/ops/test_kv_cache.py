"""`ng_kv_cache_append`, against indexing one token at a time."""

import pytest
import torch

from support.c_api import Api, ApiError
from support.kv_cache import Case
from support.layouts import LAYOUTS, laid_out

both_caches = pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
all_formats = pytest.mark.parametrize("form", ["bshd", "sbhd", "thd", "padded thd"])


@both_caches
@all_formats
@pytest.mark.parametrize(
    ("new", "cached"),
    [([1], [0]), ([1, 1, 1], [2, 3, 11]), ([0, 7, 0, 0, 12, 2, 0], [4, 2, 0, 12, 0, 5, 1]), ([0], [3]), ([], [])],
    ids=str,
)
def test_tokens_land_at_the_ends_of_their_sequences(ng, form, paged, new, cached):
    Case(form, paged, new, cached).check(ng)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("heads", "sizes"), [(1, (1, 1)), (3, (7, 16)), (9, (192, 272)), (0, (8, 8))], ids=str)
def test_dtypes_and_head_sizes(ng, dtype, heads, sizes):
    Case("bshd", True, [2, 5], [3, 0], heads, sizes, dtype).check(ng)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(ng, layout):
    case = Case("thd", True, [2, 5], [3, 0], layout=layout)
    for name in ("table", "starts", "cu_new", "cu_total"):
        setattr(case, name, laid_out(getattr(case, name), layout))
    case.check(ng)


def bad_page(number):
    case = Case("bshd", True, [5, 1], [2, 0])
    case.table[0, 1] = number
    return case


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Case("bshd", False, [1, 4], [0, 10]), "sequence 1 would have 14 tokens, but the cache holds 12"),
        (lambda: Case("thd", True, [4, 1], [2**30, 3]), "sequence 0 would have 1073741828 tokens"),
        (lambda: Case("sbhd", True, [1, 4], [0, -2]), "sequence 1 has 4 new tokens, in 5 rows and of 2 tokens"),
        (lambda: bad_page(-1), r"page_table\[0, 1\] is not one of the cache's 12 pages"),
        (lambda: bad_page(12), r"page_table\[0, 1\] is not one of the cache's 12 pages"),
    ],
)
def test_a_token_without_a_place_is_an_error_on_the_cpu_and_left_out_on_a_gpu(ng, make, message):
    case = make()
    if ng.device != "cpu":
        return case.check(ng)
    with pytest.raises(ApiError, match=message):
        case.run(ng)


@pytest.mark.gpu
@both_caches
@all_formats
def test_no_lengths_or_tables_make_the_kernel_leave_its_tensors(form, paged):
    """The harness checks the bytes around the caches. The tokens are zeros, so a stray read would show too."""
    choices = torch.tensor([-(2**31), -5, 0, 1, 2, 3, 7, 13, 2**31 - 1], dtype=torch.int32)
    for _ in range(10):
        case = Case(form, paged, [2, 3, 1], [0, 0, 0], layout="pitched")
        for tensor in (*case.tokens, *case.caches):
            tensor.zero_()
        for tensor in (case.cu_new, case.cu_total, case.starts, case.table):
            if tensor is not None:
                tensor.copy_(choices[torch.randint(len(choices), tensor.shape)])
        case.run(Api("cuda"))
        assert not any(cache.any() for cache in case.caches)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokens", lambda t: [t[0].float(), t[1]], "key has dtype float32"),
        ("tokens", lambda t: [t[0], t[1][:, :1]], r"value has shape \[2, 1, 2, 16\]"),
        ("tokens", lambda t: [t[0][:, :, :1], t[1]], r"key has shape \[2, 3, 1, 8\]"),
        ("caches", lambda c: [c[0], c[1][:2]], r"value_cache has shape \[2, 3, 2, 16\]"),
        ("caches", lambda c: [c[0][:1].expand_as(c[0]), c[1]], "key_cache"),
        ("cu_new", lambda t: t.long(), "cu_new_seqlens has dtype int64"),
        ("cu_total", lambda t: t[:2], r"cu_seqlens has shape \[2\]"),
        ("table", lambda t: t[:1], r"page_table has shape \[1, 4\], but there are 2 sequences"),
    ],
)
def test_refusals(ng, name, change, message):
    case = Case("bshd", True, [2, 1], [0, 0])
    setattr(case, name, change(getattr(case, name)))
    with pytest.raises(ApiError, match=f"ng_kv_cache_append: {message}"):
        case.run(ng)
