"""Trains with megatron-core's own model, data parallelism, optimizer, schedule and checkpoints. It runs on a rank."""

import contextlib
import functools
import gc
import multiprocessing
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from narrowgauge.torch import _offloaded
from narrowgauge.torch.distributed import context_parallel_share, update_gradient_scales
from support.megatron_runs import STEPS, Outcome
from support.passes import record_passes

DEVICE = "cuda"
_VOCABULARY, _LENGTH, _BATCH, _MICROBATCH = 64, 32, 8, 2
_MODEL = {
    "num_layers": 2,
    "hidden_size": 128,
    "ffn_hidden_size": 256,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "bf16": True,
}
_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
)


def _one_by_one(name):
    def coalesced(group, *arguments):
        *lists, options = arguments if not isinstance(arguments[-1], list) else (*arguments, None)
        keywords = {"op": options.reduceOp} if hasattr(options, "reduceOp") else {}
        works = [getattr(dist, name)(*row, group=group, async_op=True, **keywords) for row in zip(*lists, strict=True)]
        for work in works[:-1]:
            work.wait()
        return works[-1]

    return coalesced


@functools.cache
def _prepare_process():
    torch.compiler.set_stance("force_eager")  # Megatron compiles its small functions, which would take minutes.
    torch.use_deterministic_algorithms(True, warn_only=True)
    multiprocessing.current_process().daemon = False  # Megatron starts a process to save a checkpoint.
    if dist.get_backend() == "gloo":  # It lets ranks share a GPU, but cannot coalesce a GPU's tensors.
        dist.ProcessGroup.allreduce_coalesced = _one_by_one("all_reduce")
        dist.ProcessGroup.allgather_into_tensor_coalesced = _one_by_one("all_gather_into_tensor")
        dist.ProcessGroup.reduce_scatter_tensor_coalesced = _one_by_one("reduce_scatter_tensor")


@functools.lru_cache(maxsize=1)
def _arrange_ranks(**sizes):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)


def _metadata():
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"dp_cp_group": group, "distrib_optim_sharding_type": "dp_reshardable"}


@torch.no_grad()
def _draw_portable_weights(model):
    """Each is this rank's part of a tensor that is seeded by its name in a distributed checkpoint."""
    state = model.sharded_state_dict(metadata=_metadata())
    apply_factories(state)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor) and shard.data.dim() == 2:
            generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
            whole = 0.02 * torch.randn(shard.global_shape, generator=generator)
            sizes = (1,) * shard.prepend_axis_num + shard.local_shape
            part = whole[tuple(slice(at, at + size) for at, size in zip(shard.global_offset, sizes, strict=True))]
            shard.data.copy_(part.view(shard.local_shape))


def _build(run):
    options = _MODEL | run.model
    dtype = torch.bfloat16 if options["bf16"] else torch.float32
    config = TransformerConfig(**options, params_dtype=dtype, pipeline_dtype=dtype)
    _arrange_ranks(**{name: getattr(config, name) for name in _SIZES})
    seed = 1 if run.resume_at is None else 2  # Nothing but the checkpoint may bring the weights back.
    model_parallel_cuda_manual_seed(seed, te_rng_tracker=run.te_rng_tracker, force_reset_rng=True)

    experts = {"num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm}
    if run.local:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts, normalization=config.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts, **run.spec)
    ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, spec, _VOCABULARY, _LENGTH, *ends, position_embedding_type="rope").to(DEVICE)
    if run.portable:
        _draw_portable_weights(model)
    if run.fuses_wgrad:  # Its own option also reaches the output layer, which then needs Apex.
        for module in model.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = True

    distributed = run.optimizer.get("use_distributed_optimizer", False)
    sharing = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=distributed, fp8_param_gather=config.fp8_param
    )
    model = DistributedDataParallel(config, sharing, Float16Module(config, model) if config.bf16 else model)
    config.finalize_model_grads_func = finalize_model_grads
    rule = {"lr": 2e-3, "bf16": config.bf16, "params_dtype": dtype, "fp8_recipe": config.fp8 and config.fp8_recipe}
    return model, get_megatron_optimizer(OptimizerConfig(**rule | run.optimizer), [model])


def _microbatches(step):
    """This data-parallel rank's. Each token is a fixed function of the one before."""
    tokens = torch.randint(_VOCABULARY, (_BATCH, _LENGTH), generator=torch.Generator().manual_seed(step))
    own = tokens.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    if parallel_state.get_context_parallel_world_size() > 1:
        own = context_parallel_share(own, parallel_state.get_context_parallel_group(), 1)
    return [(part, (5 * part + 1) % _VOCABULARY) for part in own.to(DEVICE).split(_MICROBATCH)]


def _forward(microbatches, model):
    tokens, labels = next(microbatches)
    future = torch.ones(1, 1, _LENGTH, _LENGTH, dtype=torch.bool, device=DEVICE).triu(1)

    def loss_of(losses):
        return losses.sum(), torch.tensor(losses.numel(), dtype=torch.int32, device=DEVICE), losses.detach().mean()

    return model(tokens, None, future, labels=labels), loss_of


def _step(model, optimizer, step):
    """Returns the loss of the whole batch, and its gradient's norm."""
    model.zero_grad_buffer()
    optimizer.zero_grad()
    microbatches = _microbatches(step)
    losses = get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=iter(microbatches),
        model=[model],
        num_microbatches=len(microbatches),
        seq_length=_LENGTH,
        micro_batch_size=_MICROBATCH,
        forward_only=False,
    )
    succeeded, norm, _ = optimizer.step()
    assert succeeded
    totals = torch.tensor([sum(map(float, losses)), len(losses)], dtype=torch.float32, device=DEVICE)
    dist.all_reduce(totals)
    return float(totals[0] / totals[1]), float(norm)


def _sharded_state(model, optimizer, is_loading):
    weights = model.module.sharded_state_dict(metadata=_metadata())
    return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading, metadata=_metadata())}


@contextlib.contextmanager
def _watching(outcome):
    """Notes what narrowgauge does, since Megatron would fall back to its own code in silence."""
    take = _offloaded.Link.take

    def taking(link, device, size):
        outcome.offloaded_bytes += size
        return take(link, device, size)

    with record_passes() as passes, mock.patch.object(_offloaded.Link, "take", taking):
        yield
    outcome.passes = [each.op for each in passes if not each.is_backward]
    outcome.quantized = {each.op for each in passes if each.scaling}


def train(run):
    _prepare_process()
    gc.collect()
    model, optimizer = _build(run)
    if run.resume_at is not None:
        state = dist_checkpointing.load(_sharded_state(model, optimizer, True), run.folder)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    outcome = Outcome(quantized_parameters=sum(map(is_float8tensor, model.parameters())))
    with _watching(outcome):
        for step in range(run.resume_at or 0, STEPS):
            if step == run.save_at:
                if run.settles_scales:
                    update_gradient_scales(parallel_state.get_amax_reduction_group(with_context_parallel=True))
                dist_checkpointing.save(_sharded_state(model, optimizer, False), run.folder)
            loss, norm = _step(model, optimizer, step)
            outcome.losses.append(loss)
            outcome.gradient_norms.append(norm)
    return outcome
