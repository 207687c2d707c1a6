"""Trains the model of task.py in FP8 under Paddle.

python examples/genome/with_paddle.py --recipe delayed
"""

import numpy as np
import paddle
import task

import narrowgauge.paddle as ng


class Model(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(task.BASES, task.HIDDEN)
        self.layers = paddle.nn.LayerList(
            ng.TransformerLayer(
                task.HIDDEN,
                task.FFN,
                task.HEADS,
                layernorm_epsilon=task.EPSILON,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                bias_attr=False,
                normalization="RMSNorm",
                activation="swiglu",
            )
            for _ in range(task.LAYERS)
        )
        self.norm = ng.RMSNorm(task.HIDDEN, task.EPSILON)
        self.head = paddle.nn.Linear(task.HIDDEN, task.BASES, bias_attr=False)

    def forward(self, bases: paddle.Tensor, tables: tuple[paddle.Tensor, paddle.Tensor]) -> paddle.Tensor:
        x = self.embedding(bases)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=tables)
        return self.head(self.norm(x))


def main() -> None:
    options = task.parse_options(__doc__)
    recipe = task.RECIPES[options.recipe]
    tables = ng.RotaryPositionEmbedding(task.HIDDEN // task.HEADS, task.LENGTH)(task.LENGTH)
    model = Model()
    weights = task.initial_weights()
    weights["head.weight"] = weights["head.weight"].T  # Paddle's own Linear has [inputs, outputs].
    for name, parameter in model.named_parameters():
        parameter.set_value(weights[name.replace("ln_", "layer_norm_")].copy())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    def loss_on(batch: np.ndarray) -> paddle.Tensor:
        bases = paddle.to_tensor(batch)
        with ng.fp8_autocast(enabled=recipe is not None, fp8_recipe=recipe):
            logits = model(bases[:, :-1], tables)
        return paddle.nn.functional.cross_entropy(logits, bases[:, 1:])

    def train_step(batch: np.ndarray, learning_rate: float) -> float:
        optimizer.set_lr(learning_rate)
        optimizer.clear_grad()
        loss = loss_on(batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    task.run(options, train_step, paddle.no_grad()(lambda batch: loss_on(batch).item()))


if __name__ == "__main__":
    main()
