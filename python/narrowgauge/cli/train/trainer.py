"""The state of training: a model, its optimizer and its losses, advanced one step at a time."""

import math
from collections.abc import Mapping

import numpy as np
import torch

import narrowgauge.torch as ng
from narrowgauge.cli.train import optimizer
from narrowgauge.cli.train.batches import Batches
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.mesh import ALONE, Mesh
from narrowgauge.cli.train.settings import Settings
from narrowgauge.cli.train.shards import Shards
from narrowgauge.torch._data_parallel.layouts import local

_WARM_UP_ONE_IN = 20


def learning_rate(step: int, settings: Settings) -> float:
    """A linear rise over the first 5% of the steps, then a linear fall towards zero. Steps count from 0."""
    warm_up = settings.steps // _WARM_UP_ONE_IN
    if step < warm_up:
        return settings.lr * (step + 1) / warm_up
    return settings.lr * (settings.steps - step) / (settings.steps - warm_up)


class Trainer:
    """On a mesh, every rank calls `step`, `held_out_bits` and `state` alike. Nothing else communicates."""

    def __init__(self, corpus: Corpus, settings: Settings, device: torch.device, mesh: Mesh = ALONE) -> None:
        self.mesh = mesh
        self.settings = settings
        self.steps_done = 0
        self._shards = Shards(settings, device, mesh)
        self.model, self.parameter_count = self._shards.model, self._shards.parameters
        self.batches = Batches(corpus, settings, device, mesh)
        self._losses = torch.zeros(settings.steps, device=device)
        on_gpu = self._losses.is_cuda
        self._generator = (
            torch.cuda.default_generators[self._losses.device.index] if on_gpu else torch.default_generator
        )
        self._parameters = dict(self.model.named_parameters())
        self._optimizer = optimizer.build(self.model, settings, mesh.shards)

    def step(self) -> None:
        """Queue one optimizer step. Nothing here waits for the device."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self.steps_done, self.settings)
        # Stochastic rounding's noise depends on the seed and the step alone, so a resumed run repeats it.
        # Ranks that have the same tokens need the same noise, or their copies of the experts would drift apart.
        noise_seeds = np.random.SeedSequence(self.settings.seed, spawn_key=[self.steps_done])
        self._generator.manual_seed(int(noise_seeds.generate_state(self.mesh.shares)[self.mesh.own_share]))
        loss = self.model(*self.batches.training(self.steps_done)).mean() / self.mesh.shares
        torch.autograd.backward([loss, *self.model.take_balance_losses()])
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._losses[self.steps_done] = self.mesh.total(loss.detach()) / math.log(2)
        self.steps_done += 1

    def losses(self, start: int = 0) -> list[float]:
        """The training loss in bits a token of each step from `start` on. Waits for the device."""
        return self._losses[start : self.steps_done].tolist()

    def weights_are_finite(self) -> bool:
        """Those of this rank."""
        return all(bool(local(value).isfinite().all()) for value in self._parameters.values())

    @torch.no_grad()
    def held_out_bits(self) -> float:
        """The mean loss over the held-out tokens, under the run's recipe. Moves delayed scaling's state."""
        nats = self._losses.new_zeros((), dtype=torch.float64)
        count = torch.zeros_like(nats)
        for inputs, targets in self.batches.held_out():
            nats += self.model(inputs, targets).sum(dtype=torch.float64)
            count += (targets >= 0).sum()
        return float(self.mesh.total(nats) / self.mesh.total(count)) / math.log(2)

    def state(self) -> dict[str, torch.Tensor]:
        """On the first rank, all that `restore` needs to go on as if nothing had happened, on any mesh."""
        if self.mesh.everyone is not None:
            ng.distributed.update_gradient_scales(self.mesh.everyone)
        tensors = {f"model.{name}": self._shards.whole(name, value) for name, value in self.model.state_dict().items()}
        for name, parameter in self._parameters.items():
            for key, value in self._optimizer.state[parameter].items():
                tensors[f"optimizer.{name}.{key}"] = self._shards.whole(name, value)
        tensors["losses"] = self._losses[: self.steps_done]
        return tensors

    def restore(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises KeyError, RuntimeError or ValueError if a tensor is missing or has the wrong shape."""
        self._shards.load(
            {key.removeprefix("model."): value for key, value in tensors.items() if key.startswith("model.")}
        )
        losses = tensors["losses"]
        if losses.ndim != 1 or not 0 < len(losses) <= self.settings.steps or losses.dtype != self._losses.dtype:
            raise ValueError(f"losses is {losses.dtype} of shape {list(losses.shape)}, for {self.settings.steps} steps")
        self.steps_done = len(losses)
        saved = self._optimizer.state_dict()
        for group in saved["param_groups"]:
            group["step"] = self.steps_done
            for index, name in zip(group["params"], group["param_names"], strict=True):
                saved["state"][index] = {
                    key: self._shards.part(name, tensors[f"optimizer.{name}.{key}"])
                    for key in optimizer.states_of(group)
                }
        self._optimizer.load_state_dict(saved)
        self._losses[: self.steps_done] = losses
