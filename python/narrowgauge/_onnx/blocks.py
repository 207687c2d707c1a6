"""The pass of every module that has products, as in src/layers/block.cpp."""

from narrowgauge import _specs
from narrowgauge._onnx import attention, conv, stages
from narrowgauge._onnx.graph import Graph, Value
from narrowgauge._onnx.linear import Precision, linear


def blocks(g: Graph, spec: _specs.BlocksPass) -> list[Value]:
    """The last block's output, and then each block's further results."""
    precision = Precision(spec.recipe, g.dtype(spec.x, spec.dtype))
    x = y = g.rounded(g.floats(spec.x), precision.dtype)
    further: list[Value] = []
    for block in spec.blocks:
        x = x if block.parallel else y
        y, *results = _block(g, block, precision, x, y)
        further += results
    return [y, *further]


def _block(g: Graph, block: _specs.Block, precision: Precision, x: Value, previous: Value) -> list[Value]:
    stages.refuse_dropout(g, block.dropout)
    x = stages.normalize(g, block.norm, x) if block.norm else x
    stored = g.rounded(x, precision.dtype)
    if not block.linears:
        return [stored]
    further = [stored] if block.return_norm_output else []
    if len(block.linears) > 1:
        x, *state = _middle(g, block, precision, linear(g, block.linears[0], precision, x))
        further += state
    residual = (stored if block.residual_after_norm else previous) if block.residual else None
    return [linear(g, block.linears[-1], precision, x, residual), *further]


def _middle(g: Graph, block: _specs.Block, precision: Precision, hidden: Value) -> list[Value]:
    """Its output, and then any state."""
    if block.activation:
        return [stages.activate(g, block.activation, hidden)]
    if block.attention:
        projections = [hidden]
        if (context := block.attention.encoder_output) is not None:
            projections.append(linear(g, block.linears[1], precision, g.rounded(g.floats(context), precision.dtype)))
        return [attention.multi_head(g, block.attention, precision.dtype, projections)]
    mixer = block.hyena_mixer
    assert mixer is not None, "a middle stage lies between linears"
    there, back = ([1, 2, 0], [2, 0, 1]) if mixer.sequence_first else ([0, 2, 1], [0, 2, 1])
    channels = g.shape(block.linears[-1].weight.parts[0].tensor)[1]
    y, *state = conv.hyena_mixer(g, mixer, g.Transpose(hidden, perm=there), channels)
    return [g.rounded(g.Transpose(y, perm=back), precision.dtype), *state]
