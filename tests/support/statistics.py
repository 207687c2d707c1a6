"""What ng_statistics records, by float64 arithmetic."""

import math

FIELDS = (
    *("tensors", "elements", "zeros", "nonfinite", "sum", "sum_magnitudes", "sum_squares"),
    *("underflows", "saturations", "squared_error"),
    *("min", "least_magnitude", "min_scale", "max", "max_scale", "block_ratio"),
)


def _least(values):
    return min(values.flatten().tolist(), default=math.inf)


def of_values(x):
    x = x.double()
    return {
        "elements": x.numel(),
        "zeros": (x == 0).sum().item(),
        "nonfinite": (~x.isfinite()).sum().item(),
        "sum": x.sum().item(),
        "sum_magnitudes": x.abs().sum().item(),
        "sum_squares": x.square().sum().item(),
        "min": _least(x[~x.isnan()]),
        "max": -_least(-x[~x.isnan()]),
        "least_magnitude": _least(x.abs()[x.abs() > 0]),
    }


def of_codes(x, coded):
    x = x.double()
    return {"underflows": ((coded == 0) & (x != 0)).sum().item(), "squared_error": (coded - x).square().sum().item()}


def block_ratio(x, rows, cols):
    blocks = (block[block != 0].abs().double() for band in x.split(rows) for block in band.split(cols, 1))
    return max((block.max() / block.min()).item() if len(block) else 1.0 for block in blocks)


def assert_fields(actual, expected, tolerance=1e-12):
    """The sum is compared on the scale of the magnitudes', and the error allows for codes' values in FP32."""
    actual = actual._asdict() if hasattr(actual, "_asdict") else dict(zip(FIELDS, actual.tolist(), strict=True))
    for name, value in expected.items():
        size = expected["sum_magnitudes"] if name == "sum" else abs(value)
        bound = max(tolerance, 1e-5 if name in ("squared_error", "min_scale", "max_scale") else 0) * size
        same = actual[name] == value or (math.isnan(value) and math.isnan(actual[name]))
        assert same or abs(actual[name] - value) <= bound < math.inf, f"{name} is {actual[name]}, and not {value}"
