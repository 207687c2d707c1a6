"""Trains the model of task.py in FP8 under PyTorch.

python examples/genome/with_torch.py --recipe delayed
"""

import numpy as np
import task
import torch

import narrowgauge.torch as ng


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(task.BASES, task.HIDDEN)
        self.layers = torch.nn.ModuleList(
            ng.TransformerLayer(
                task.HIDDEN,
                task.FFN,
                task.HEADS,
                layernorm_epsilon=task.EPSILON,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                bias=False,
                normalization="RMSNorm",
                activation="swiglu",
                fuse_qkv_params=True,
                qkv_weight_interleaved=False,
                attn_input_format="bshd",
            )
            for _ in range(task.LAYERS)
        )
        self.norm = ng.RMSNorm(task.HIDDEN, task.EPSILON)
        self.head = torch.nn.Linear(task.HIDDEN, task.BASES, bias=False)

    def forward(self, bases: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = self.embedding(bases)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
        return self.head(self.norm(x))


def main() -> None:
    options = task.parse_options(__doc__)
    recipe = task.RECIPES[options.recipe]
    angles = ng.RotaryPositionEmbedding(task.HIDDEN // task.HEADS)(task.LENGTH)
    model = Model().to(angles.device)
    model.load_state_dict({name: torch.from_numpy(values) for name, values in task.initial_weights().items()})
    optimizer = torch.optim.Adam(model.parameters())

    def loss_on(batch: np.ndarray) -> torch.Tensor:
        bases = torch.from_numpy(batch).to(angles.device)
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            logits = model(bases[:, :-1], angles)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), bases[:, 1:].flatten())

    def train_step(batch: np.ndarray, learning_rate: float) -> float:
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        loss = loss_on(batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    task.run(options, train_step, torch.no_grad()(lambda batch: loss_on(batch).item()))


if __name__ == "__main__":
    main()
