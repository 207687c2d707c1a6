"""A Paddle state dict that this release wrote. tests/compat/paddle_cases.py loads the other one."""

import numpy as np
import stored_files as stored

from support.paddle_import import ON_ONE_WORKER, load


@ON_ONE_WORKER
def test_paddle_1():
    paddle, ng = load("paddle"), load("narrowgauge.paddle")
    values = {name: tensor.numpy() for name, tensor in stored.expected("paddle-1").items()}
    state = paddle.load(str(stored.STORED / "paddle-1/layer.pdparams"), return_numpy=True)
    layer = ng.TransformerLayer(stored.WIDTH, stored.WIDTH, 1, None, 1e-5, 0.0, 0.0)
    assert layer.set_state_dict(state) == ([], [])
    np.testing.assert_equal({name: tensor.numpy() for name, tensor in layer.state_dict().items()}, dict(state))
    y = values["y.layer"]
    np.testing.assert_allclose(layer(paddle.to_tensor(values["x"])).numpy(), y, rtol=0, atol=2e-3 * np.abs(y).max())
