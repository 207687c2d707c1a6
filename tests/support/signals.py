"""The types that convolutions take, and their bound: relative L2 distance from a float64 sum, row by row."""

import torch

REAL = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
BOUNDS = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-13}


def normal(dtype, *shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).to(dtype)


def assert_rows_close(actual, exact, bound, name="the result", few=16):
    """A few samples can cancel by chance, so the rows with at most `few` that are not zero are judged together."""
    assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    error, size = (torch.linalg.vector_norm(t, dim=-1) for t in (actual.detach().cpu().double() - exact, exact))
    short = (exact != 0).sum(-1) <= few
    error, size = (torch.cat([norms[~short], norms[short].norm()[None]]) for norms in (error, size))
    assert (error <= bound * size).all(), f"{name} uses {(error / size).nan_to_num().max() / bound:.3g} times its bound"
