"""A linear layer's three products in float64, on operands that ml_dtypes has quantized."""

from layer_harness import HIDDEN, build, noise, relative_error

from support import blocks, fp8


def coded(x, kind, columnwise=False):
    """What the matrix x stands for in a format, in float64. An FP8 dtype means current scaling."""
    x = x.detach().cpu()
    if kind is None:
        return x.double()
    if not isinstance(kind, blocks.Kind):
        scale = fp8.current_scale(fp8.amax_of(x), kind)
        return fp8.decode(fp8.encode(x, scale, kind)).double() / float(scale)
    values = blocks.quantized(x, kind, columnwise).values()
    return values[:, : len(x)].T if columnwise else values[:, : x.shape[1]]


def linear_case(device, **options):
    return build("Linear", device, bias=False, name="fc", **options), *(
        noise((40, width), width, device=device) for width in (HIDDEN, 96)
    )


def assert_products(results, x, weight, grad, kinds, names=("output 0", "input", "weight")):
    """`kinds` are the formats of the two operands of fprop, of dgrad and of wgrad."""
    (a, b), (c, d), (e, f) = kinds
    exact = (
        coded(x, a) @ coded(weight, b).T,
        coded(grad, c) @ coded(weight, d, True),
        coded(grad, e, True).T @ coded(x, f, True),
    )
    for name, expected, pair in zip(names, exact, kinds, strict=True):
        on_fp8_cores = x.is_cuda and pair[0] in fp8.FORMATS
        assert relative_error(results[name], expected) < (6e-3 if on_fp8_cores else 1e-5), name


FP8 = (fp8.E4M3, fp8.E4M3), (fp8.E5M2, fp8.E4M3), (fp8.E5M2, fp8.E4M3)
WIDE = None, None
