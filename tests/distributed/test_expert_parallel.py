"""Experts on several ranks, against float64 and against one process that has them all."""

import copy

import pytest
import torch
import torch.distributed as dist
from data_parallel_harness import RECIPES, WIDTH, assert_close, mesh_of, noise, quantizing, stored
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import narrowgauge.torch as ng
from narrowgauge.torch.distributed import combine_tokens, dispatch_tokens, load_checkpoint, save_checkpoint
from support.traffic import Traffic

EXPERTS = 8
TOKENS = 19, 0, 33, 1  # By rank.


def routed(step, rank, device):
    """A rank's tokens, their mask, probabilities and gradient. At step 0, the second half of the experts is idle."""
    seed, tokens = 100 * step + 10 * rank, TOKENS[(rank + 2 * step) % 4]
    x, gradient = (noise((tokens, WIDTH), seed + i, device) * (1 + rank) for i in (0, 1))
    mask = noise((tokens, EXPERTS), seed + 2, device) > 0.5
    if step == 0:
        mask[:, EXPERTS // 2 :] = False
    return x.requires_grad_(), mask, noise((tokens, EXPERTS), seed + 3, device).requires_grad_(), gradient


def everyones(step, device):
    parts = zip(*(routed(step, rank, device) for rank in range(dist.get_world_size())), strict=True)
    return [torch.cat(part).detach().requires_grad_(part[0].requires_grad) for part in parts]


def own(rows, step):
    sizes = [TOKENS[(rank + 2 * step) % 4] for rank in range(dist.get_world_size())]
    return rows.split(sizes)[dist.get_rank()]


def twins(kind, *sizes, **options):
    whole, shared = kind(EXPERTS, *sizes, **options), kind(EXPERTS, *sizes, ep_group=dist.group.WORLD, **options)
    for seed, (name, param) in enumerate(whole.named_parameters()):
        param.detach().copy_(noise(param.shape, seed, param.device) / 4)
        if hasattr(shared, name):
            getattr(shared, name).detach().copy_(param.detach())
    return whole, shared


def mix(experts, x, mask, probs, **options):
    rows, routes = dispatch_tokens(x, mask, experts, **options)
    return combine_tokens(experts(rows, routes.m_splits), routes, probs)


def against_float64(device):
    whole, shared = twins(ng.GroupedLinear, WIDTH, WIDTH, device=device)
    exact = {name: param.detach().double().requires_grad_() for name, param in whole.named_parameters()}
    for step, multiple in ((0, 1), (1, 1), (1, 16)):
        x, mask, probs, gradient = everyones(step, device)
        terms = (x.double() @ exact[f"weight{i}"].T + exact[f"bias{i}"] for i in range(EXPERTS))
        expected = sum((probs * mask)[:, [i]] * term for i, term in enumerate(terms))
        expected.backward(gradient.double())
        given = routed(step, dist.get_rank(), device)
        actual = mix(shared, *given[:3], row_multiple=multiple)
        actual.backward(given[3])
        assert len(dispatch_tokens(*given[:2], shared, multiple)[0]) % multiple == 0
        pairs = [(actual, own(expected, step)), (given[0].grad, own(x.grad, step))]
        pairs += [(given[2].grad, own(probs.grad, step))]
        pairs += [(param.grad, exact[name].grad) for name, param in shared.named_parameters()]
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-3)
    with torch.inference_mode():
        y = mix(copy.deepcopy(shared), given[0][None], *given[1:3])
    torch.testing.assert_close(y, actual.detach()[None])


@pytest.mark.parametrize("size", [2, 4])
def test_uneven_and_empty_counts_match_float64(size, ranks, device):
    ranks(size)(against_float64, device)


def against_one_process(device, names):
    rank, size = dist.get_rank(), dist.get_world_size()
    for name in names:
        whole, shared = twins(ng.GroupedMLP, WIDTH, 32, activation="swiglu", device=device)
        for step in range(2):
            x, mask, probs, gradient = everyones(step, device)
            with quantizing(name, alone=True):
                rows, row_id_map = ng.moe_permute(x, mask)
                expected = ng.moe_unpermute(whole(rows, mask.sum(0).tolist()), row_id_map, probs)
            expected.backward(gradient)
            given = routed(step, rank, device)
            with quantizing(name):
                actual = (
                    ng.checkpoint(mix, shared, *given[:3], use_reentrant=False) if step else mix(shared, *given[:3])
                )
            actual.backward(given[3])
            assert_close(actual, own(expected, step), name)
            assert_close(given[0].grad, own(x.grad, step), name)
        for key, param in shared.named_parameters():
            assert_close(param.grad, whole.get_parameter(key).grad, f"{name}: {key}")
        if name == "delayed":
            ng.distributed.update_gradient_scales()
            for key in ("fp8_meta_scale_fwd", "fp8_meta_scale_bwd"):  # By product, then by rank.
                assert_close(getattr(shared, key), getattr(whole, key).view(2, size, -1)[:, rank].flatten(), key)


@pytest.mark.parametrize(("size", "names"), [(2, [*RECIPES]), (4, ["delayed", "current"])], ids=["2", "4"])
def test_each_expert_has_the_codes_and_scales_of_one_process(size, names, ranks, device):
    ranks(size)(against_one_process, device, names)


class Mixture(torch.nn.Module):
    def __init__(self, device, group=None):
        super().__init__()
        self.router = ng.Linear(WIDTH, EXPERTS, device=device)
        self.experts = ng.GroupedMLP(EXPERTS, WIDTH, 32, device=device, ep_group=group)

    def forward(self, x, mask):
        return x + mix(self.experts, x, mask, self.router(x).softmax(-1))


def take_step(device, batches, owners, source, target):
    """With `owners` ranks to each set of experts, under FSDP2; or else in one process."""
    mesh = owners and mesh_of(device, data=batches // owners, expert=owners)
    model = Mixture(device, mesh["expert"].get_group() if mesh else None)
    if mesh:
        fully_shard(model.experts, mesh=mesh["data"])
        model.experts.set_force_sum_reduction_for_comms(batches > owners)
        model.experts.set_gradient_divide_factor(batches)
        fully_shard(model, mesh=mesh_of(device))
    optimizer = ng.optimizers.FusedSGD(model.parameters(), 0.1, 0.5, max_grad_norm=1.0)
    step = load_checkpoint(source, model, optimizer)["step"] if source else 0
    given = [routed(step, rank, device) for rank in ([dist.get_rank()] if mesh else range(batches))]
    with quantizing("delayed", alone=not mesh):
        outputs = [model(x, mask) for x, mask, *_ in given]
    torch.autograd.backward(outputs, [gradient for *_, gradient in given])
    for param in () if mesh else model.parameters():
        param.grad /= batches
    optimizer.step()
    save_checkpoint(target, model, optimizer, {"step": step + 1})
    return optimizer.grad_norm.cpu()


@pytest.mark.parametrize(("size", "owners"), [(2, 2), (4, 2)])
def test_experts_load_clip_step_and_save_as_one_process(size, owners, ranks, device, tmp_path):
    start, alone, together = (tmp_path / folder for folder in ("start", "alone", "together"))
    take_step(device, size, None, None, start)
    norm = take_step(device, size, None, start, alone)
    assert norm > 1
    for actual in ranks(size)(take_step, device, size, owners, start, together):
        assert_close(actual.to(device), norm.to(device))
    before, expected, actual = map(stored, (start, alone, together))
    assert actual.keys() == expected.keys()
    share = 1e-3 if device == "cpu" else 0.1
    for key, value in expected.items():
        change = value if "fp8_meta" in key else value - before[key]
        assert (actual[key] - value).norm() <= share * change.norm() + 1e-6 * value.norm(), key


def count_bytes(device):
    """Every rank's 16 tokens go to the first and the last two experts, so rank 1 gets twice the rows of rank 0."""
    experts = ng.GroupedLinear(
        EXPERTS, WIDTH, WIDTH, device=device, params_dtype=torch.bfloat16, ep_group=dist.group.WORLD
    )
    mask = torch.tensor([1, 0, 0, 0, 0, 0, 1, 1], device=device).expand(16, -1)
    with Traffic() as traffic:
        mix(experts, noise((16, WIDTH), 0, device, torch.bfloat16).requires_grad_(), mask, None).sum().backward()
    return traffic.bytes


def test_the_bytes_of_a_step(ranks, device):
    expected = [2 * 2 * WIDTH * (48 + received) + 4 * (EXPERTS + 4) for received in (32, 64)]
    assert ranks(2)(count_bytes, device) == expected


def misuse(device):
    rank, world = dist.get_rank(), dist.group.WORLD
    with pytest.raises(ValueError, match=r"^GroupedMLP: num_gemms is 3, which does not divide among the 2 ranks"):
        ng.GroupedMLP(3, 8, 8, ep_group=world)
    model = Mixture(device, world)
    x, mask, probs, _ = routed(0, 0, device)
    faults = {  # Only rank 1 has them.
        r"routing_map has shape \[19, 7\]": (x, mask[:, :7]),
        "routing_map has dtype float32": (x, mask.float()),
        "inp is of type NoneType": (None, mask),
        "the dtype of inp is torch.float64": (x.double(), mask),
    }
    for message, arguments in faults.items():
        expected = message if rank else r"the arguments of ep_group's ranks \[1\] were refused"
        with pytest.raises((TypeError, ValueError), match=f"^dispatch_tokens: {expected}"):
            dispatch_tokens(*(arguments if rank else (x, mask)), model.experts)
    with pytest.raises(ValueError, match=r"are \(32, torch.float32, True\), \(32, torch.float32, False\) on the ranks"):
        dispatch_tokens(x.detach() if rank else x, mask, model.experts)
    rows, routes = dispatch_tokens(x, mask, model.experts)
    with pytest.raises(ValueError, match=rf"^combine_tokens: inp has shape .* the experts' {len(rows)} rows"):
        combine_tokens(rows.new_zeros(len(rows) + 1, WIDTH), routes)
    torch.testing.assert_close(combine_tokens(rows, routes, probs), x * (probs * mask).sum(1, True))
    with pytest.raises(ValueError, match=r"^dispatch_tokens: DistributedDataParallel has the parameters of experts"):
        DistributedDataParallel(model)(x, mask)
    names = [name for name, _ in model.experts.named_parameters("experts")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    assert DistributedDataParallel(model)(x, mask).shape == x.shape
    with pytest.raises(ValueError, match=r"^GroupedMLP: fully_shard's mesh has the ranks \[0, 1\]"):
        fully_shard(Mixture(device, world), mesh=mesh_of(device))


def test_bad_input_raises_on_every_rank_and_the_group_goes_on(ranks, device):
    ranks(2)(misuse, device)
