"""Muon and MuonClip."""

import math
from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs import optimizer as specs
from narrowgauge.torch._data_parallel.layouts import is_dtensor
from narrowgauge.torch.attention import DotProductAttention, MultiheadAttention, track_max_logit
from narrowgauge.torch.optimizers import _projections, _rules, _states
from narrowgauge.torch.optimizers._across_ranks import ShardedClip
from narrowgauge.torch.optimizers._fused import FusedOptimizer, StepDescription
from narrowgauge.torch.optimizers._stateful import Group
from narrowgauge.torch.optimizers._states import MASTER


class Muon(FusedOptimizer):
    """torch.optim.Muon, with FP32 momentum buffers.

    A group with `use_muon=False` takes AdamW's step instead, with its `betas` and `adam_eps`. That is for embeddings,
    the head, and all that is no matrix. `master_weights` and `max_grad_norm` are those of `FusedAdam`.
    """

    _op = "Muon"

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        self.master_weights = bool(master_weights)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adam_eps": adam_eps,
            "use_muon": True,
        }
        super().__init__(params, defaults, max_grad_norm)

    def _method(self, group: Group) -> _rules.Method:
        return _rules.muon(self._op, group) if group["use_muon"] else _rules.adam(self._op, group, True, "adam_eps")

    def _settle(self, group: Group) -> None:
        super()._settle(group)
        for param in group["params"] if group["use_muon"] else ():
            if param.ndim != 2:
                raise ValueError(
                    f"{self._op}: a parameter has shape {list(param.shape)}, and Muon takes only matrices. "
                    "Put it in a group with use_muon=False."
                )


class MuonClip(Muon):
    """`Muon`, and then the QK clip of every `MultiheadAttention` in `model` whose projections it trains.

    A head whose largest score since the last step is `ratio` times `threshold`, with a ratio above 1, has its queries
    divided by `ratio ** alpha` and its keys by `ratio ** (1 - alpha)`. Where heads share a key, the queries take it
    all. `max_logit` holds those scores after the step. Replicas that see different data pass their `process_group`,
    so that they clip alike. Other options are `Muon`'s, but by default the rate suits AdamW's settings.
    """

    _op = "MuonClip"

    def __init__(
        self,
        params: Any,
        model: torch.nn.Module,
        lr: float | torch.Tensor = 1e-3,
        *,
        threshold: float = 100.0,
        alpha: float = 0.5,
        process_group: Any = None,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> None:
        op = self._op
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"{op}: model is {_arguments.show(model)}. Pass the module that holds the attention layers."
            )
        super().__init__(params, lr, adjust_lr_fn=adjust_lr_fn, **options)
        self.threshold = _arguments.number(op, "threshold", threshold, least=torch.finfo(torch.float32).tiny)
        self.alpha = _arguments.probability(op, "alpha", alpha)
        self.process_group = process_group
        trained = {param for group in self.param_groups for param in group["params"]}
        self.layers: list[tuple[MultiheadAttention, list[_projections.Rows]]] = []
        for name, module in model.named_modules():
            if isinstance(module, MultiheadAttention) and not trained.isdisjoint(module.parameters()):
                parts = list(_projections.query_and_key_rows(op, name, module))
                frozen = [part.name for part in parts if part.param not in trained]
                if 0 < len(frozen) < len(parts):
                    raise ValueError(f"{op}: the clip must rescale {frozen[0]}, which is not in params. Add it.")
                self.layers += [] if frozen else [(module, parts)]
        if not self.layers:
            raise ValueError(f"{op}: model has no MultiheadAttention whose projections are in params. Use Muon.")
        attentions = torch.nn.ModuleList(module for module, _ in self.layers)
        self.running_max_logit = track_max_logit(attentions)
        cores = (module for module in attentions.modules() if isinstance(module, DotProductAttention))
        self.tracked = [(core, core.running_max_logit) for core in cores]
        self.max_logit = self.running_max_logit.clone()

    def _conditions(self) -> Any:
        return super()._conditions(), self.threshold, self.alpha

    def _before_step(self) -> None:
        if any(core.running_max_logit is not scores for core, scores in self.tracked):
            raise RuntimeError(
                f"{self._op}: an attention's running_max_logit has been replaced, by track_max_logit or by another "
                "MuonClip, so nothing would be clipped. Build this optimizer last, and read its max_logit."
            )
        if self.process_group is not None:
            torch.distributed.all_reduce(self.running_max_logit, torch.distributed.ReduceOp.MAX, self.process_group)

    def _after_step(self) -> None:
        self.max_logit.copy_(self.running_max_logit)
        self.running_max_logit.fill_(-math.inf)

    def _describe_qk_clip(self, description: StepDescription) -> specs.QkClip | None:
        if description.device != self.running_max_logit.device:
            return None
        group_of = {param: group for group in self.param_groups for param in group["params"]}
        heads = self.running_max_logit.split([module.num_attention_heads_per_partition for module, _ in self.layers])
        described, options = [], (float(self.threshold), float(self.alpha))
        for (module, parts), max_logit in zip(self.layers, heads, strict=True):
            sizes = module.num_gqa_groups_per_partition, module.hidden_size_per_attention_head
            slot = description.add("max_logit", max_logit)
            for name, param, first, group_rows, keys in parts:
                part = specs.HeadRows(name, 0, slot, *sizes, first, group_rows, keys)
                state = self._state_of(param, group_of[param])
                description.changed.append(param)
                if _states.is_quantized(param):  # It will be written from its master.
                    description.quantized[param] = state
                copies: list[tuple[Any, Any]] = [(state, MASTER)] if MASTER in state else []
                copies += [] if _states.is_quantized(param) else [((param,), 0)]
                for holder, key in copies:
                    if is_dtensor(param):
                        clip = specs.QkClip(*options, (part._replace(max_logit=1),))
                        description.clips.append(ShardedClip(holder, key, max_logit, clip))
                    else:
                        title = f"the master of {name}" if key == MASTER else name
                        described.append(part._replace(tensor=description.add_held(title, holder, key)))
        return specs.QkClip(*options, tuple(described))
