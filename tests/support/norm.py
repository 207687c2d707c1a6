"""Checks of the norms against float64."""

from support.bounds import assert_same_bits, assert_within, rounded
from support.c_api import Api
from support.layouts import blank, laid_out, normal
from support.producers import check_plain


def check_forward(ng, norm, layout="dense"):
    rows = norm.mean.numel()
    mean, inverse_deviation = blank([rows]), blank([rows])
    y = check_plain(ng, norm.forward(), layout)
    assert_same_bits(norm.forward(mean, inverse_deviation).plain(ng, layout), y, "a second run")
    exact = norm.inverse_deviation.flatten()
    assert_within(inverse_deviation, exact, exact * norm.deviation_error.flatten(), "inverse_deviation")
    if not norm.rms:
        assert_within(mean, norm.mean.flatten(), norm.mean_error.flatten(), "mean")


def check_backward(ng, norm, residual=False, layout="dense", output_layout="dense", grad_y=None):
    x, gamma = norm.x, norm.gamma
    grad_y = laid_out(normal(*x.shape, dtype=x.dtype), layout) if grad_y is None else grad_y
    grad_residual = laid_out(normal(*x.shape, dtype=x.dtype), layout) if residual else None

    def gradients(api):
        results = [blank(like.shape, like.dtype, output_layout) for like in (x, gamma, gamma)]
        norm.run_backward(api, grad_y, grad_residual, *results)
        return results

    ours, again, twins = gradients(ng), gradients(ng), gradients(Api("cpu"))
    expected = norm.gradients(grad_y, grad_residual)
    for i, name in enumerate(["grad_x", "grad_gamma"] + ["grad_beta"] * (not norm.rms)):
        bound = rounded(*expected[i], ours[i].dtype)
        assert_within(ours[i], expected[i][0], bound, name)
        assert_same_bits(again[i], ours[i], f"a second {name}")
        assert_within(ours[i], twins[i], 2 * bound, f"the difference from the CPU twin's {name}")
