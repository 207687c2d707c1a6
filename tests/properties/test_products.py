"""Matrix products, alone and in groups."""

from support import block_products, fp8, grouped_products
from support.bounds import WIDE
from support.cases import for_all
from support.grouped import Split
from support.layouts import blank, normal, state
from support.products import check_exact, integers


def split_of(case):
    return Split([case.size(130) for _ in range(case.size(4, 1))])


@for_all
def test_gemm(case):
    m, n, k, dtype = case.size(140), case.size(140), case.size(140), case.dtype()
    types = [case.pick(fp8.FORMATS) for _ in "ab"] if case.flag() else [case.dtype(WIDE)] * 2
    a, b = integers(m, k, dtype=types[0]), integers(n, k, dtype=types[1])
    bias, addend = case.maybe(integers(n, dtype=case.dtype())), case.maybe(integers(m, n, dtype=dtype))
    if addend is not None and case.flag():
        out = addend = state(addend)
    else:
        out = blank([m, n], dtype)
    check_exact(case.api, a, b, out, bias, addend)


@for_all
def test_gemm_of_blocks(case):
    m, n, k, dtype = case.size(140), case.size(140), 16 * case.size(18), case.dtype()
    a, b = block_products.quantized_pair(case.pick(block_products.PAIRS.values()), m, n, k)
    terms = [case.maybe(normal(*shape, dtype=dtype)) for shape in ([n], [m, n])]
    block_products.check(case.api, a, b, blank([m, n], dtype), *terms)


@for_all
def test_grouped_gemm(case):
    recipe, n, k = case.pick(grouped_products.RECIPES), case.size(140), case.size(140)
    columnwise, bias = bool(case.flag()), case.pick([None, "stacked", "apart"])
    grouped_products.check_by_rows(case.api, recipe, split_of(case), n, k, columnwise, bias)


@for_all
def test_grouped_gemm_over_rows(case):
    recipe, m, n = case.pick(grouped_products.RECIPES), case.size(140), case.size(140)
    grouped_products.check_over_rows(case.api, recipe, split_of(case), m, n, accumulate=case.flag())
