"""Runs a Triton kernel inside `jit`, on a GPU.

Triton compiles it while the function is traced, and the program carries the binary. Its arguments are pointers to the
inputs and then to the outputs. All others, numbers included, come from `constexprs`.
"""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from narrowgauge import _arguments
from narrowgauge.jax import _library, _manual
from narrowgauge.jax._operands import as_array

try:
    import triton
    from triton.backends.compiler import GPUTarget
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "narrowgauge.jax.triton_extensions needs Triton, which is not installed. Run `pip install triton`.",
        name=error.name,
    ) from error

__all__ = ["triton_call", "triton_call_lowering"]

# Blocks along up to three axes, or a function that takes the constants by name and returns those.
Grid = int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]]
Types = tuple[jax.ShapeDtypeStruct, ...]

_OP = "triton_call"
_OPTIONS = "num_warps", "num_stages", "num_ctas", "maxnreg"
_LAUNCHES_TIMED = 16
_POINTERS = {"bool": "*i1", "bfloat16": "*bf16", "float8_e4m3fn": "*fp8e4nv", "float8_e5m2": "*fp8e5"}
_POINTERS |= {f"float{bits}": f"*fp{bits}" for bits in (16, 32, 64)}
_POINTERS |= {f"{kind}{bits}": f"*{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class _Launch(NamedTuple):
    """What src/bindings/xla_triton.cpp is told."""

    binary: bytes
    name: str
    fields: tuple[int, ...]
    buffers: tuple[int, ...]  # Of the kernel's pointers, among the operands and then the results.
    outputs: Types
    scratch_bytes: int
    aliases: tuple[tuple[int, int], ...]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        types = [*self.outputs, jax.ShapeDtypeStruct([self.scratch_bytes], jnp.uint8)]
        call = jax.ffi.ffi_call(
            _library.TRITON_TARGET, types, vmap_method="sequential", input_output_aliases=dict(self.aliases)
        )
        *results, _ = call(
            *arrays,
            binary=self.binary,
            digest=hashlib.sha256(self.binary).hexdigest(),
            name=self.name,
            launch=np.array(self.fields, np.int32),
            aliases=_library.describe_aliases(dict(self.aliases), arrays),
            buffers=np.array([*self.buffers, len(arrays) + len(self.outputs)], np.int32),
        )
        return [_manual.vary(result, _manual.varying_axes(*arrays)) for result in results]


def _variants(kernel: Any, constants: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """The function under `autotune` and `heuristics`, with each set of constants and options that they offer."""
    if isinstance(kernel, triton.runtime.Heuristics):
        for name, choose in kernel.values.items():
            constants = constants | {name: choose(constants)}
        return _variants(kernel.fn, constants)
    if isinstance(kernel, triton.runtime.Autotuner):
        kernel.nargs = constants
        configs = kernel.prune_configs({})
        for config in configs:
            _arguments.refuse(_OP, **{"a configuration's pre_hook": config.pre_hook})
        return [each for config in configs for each in _variants(kernel.fn, config.all_kwargs() | constants)]
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(f"{_OP}: kernel is {kernel!r}. Pass a function under triton.jit.")
    return [(kernel, {param.name: param.default for param in kernel.params if param.has_default} | constants)]


def _blocks(grid: Grid, constants: dict[str, Any]) -> list[int]:
    given = grid(constants) if callable(grid) else grid
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{_OP}: grid is {given!r}. Pass one to three sizes.")
    return [_arguments.count(_OP, "a size in grid", size) for size in sizes] + [1] * (3 - len(sizes))


def _compile(
    function: Any,
    constants: dict[str, Any],
    grid: Grid,
    inputs: Types,
    outputs: Types,
    aliases: Mapping[int, int],
    capability: int,
) -> _Launch:
    names = function.arg_names
    for name in constants:
        _arguments.choose(_OP, "a key of constexprs", name, (*names, *_OPTIONS))
    pointers = [name for name in names if name not in constants]
    types = (*inputs, *outputs)
    buffers = list(range(len(types)))
    if len(pointers) != len(types):  # An output that is an input too may have one pointer for both.
        buffers = [index for index in buffers if index - len(inputs) not in aliases.values()]
    if len(pointers) != len(buffers):
        raise ValueError(
            f"{_OP}: the kernel's arguments {pointers} are not in constexprs, but there are {len(inputs)} inputs and "
            f"{len(outputs)} outputs. Give it a pointer to each, and pass all else in constexprs."
        )
    signature = dict.fromkeys(names, "constexpr")
    for name, index in zip(pointers, buffers, strict=True):
        _arguments.choose(_OP, f"the dtype of {name}", types[index].dtype.name, _POINTERS)
        signature[name] = _POINTERS[types[index].dtype.name]
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = triton.compiler.ASTSource(
        function, signature, {name: constants[name] for name in names if name in constants}, aligned
    )
    options = {name: constants[name] for name in _OPTIONS if name in constants}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    needs, blocks = compiled.metadata, _blocks(grid, constants)
    fields = *blocks, 32 * needs.num_warps, needs.shared, needs.num_ctas
    scratch_bytes = math.prod(blocks) * needs.num_ctas * needs.global_scratch_size
    return _Launch(
        compiled.asm["cubin"], needs.name, fields, tuple(buffers), outputs, scratch_bytes, tuple(aliases.items())
    )


@functools.lru_cache(maxsize=256)
def _fastest(launches: tuple[_Launch, ...], inputs: Types, device: Any) -> _Launch:
    """Times each on inputs of zeros, in a thread that is outside the caller's trace."""

    def seconds(launch: _Launch) -> float:
        def repeat(arrays: list[jax.Array]) -> Any:
            # The barrier makes each launch wait for the one before, and keeps XLA from merging them.
            def once(_: Any, carried: Any) -> Any:
                return jax.lax.optimization_barrier((carried[0], launch(*carried[0])))

            return jax.lax.fori_loop(0, _LAUNCHES_TIMED, once, (arrays, launch(*arrays)))[1]

        arrays = [jnp.zeros(each.shape, each.dtype, device=device) for each in inputs]
        timed, times = jax.jit(repeat), []
        try:
            for _ in range(4):
                start = time.perf_counter()
                jax.block_until_ready(timed(arrays))
                times.append(time.perf_counter() - start)
        except jax.errors.JaxRuntimeError:  # It needs too much of the GPU. If all do, the real call says so.
            return math.inf
        return min(times)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(min, launches, key=seconds).result()


def triton_call(
    *arrays: jax.Array,
    kernel: Any,
    out_shape: Any,
    grid: Grid,
    input_output_aliases: Mapping[int, int] | None = None,
    constexprs: Mapping[str, Any] | None = None,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> Any:
    """The outputs of `kernel`, shaped like the pytree `out_shape`. It has no gradient until given a `custom_vjp`.

    An output is uninitialized, unless `input_output_aliases` makes it start as an input. Under `triton.autotune`, the
    configurations are timed once for each set of shapes.
    """
    arrays = tuple(as_array(_OP, f"arrays[{index}]", array) for index, array in enumerate(arrays))
    leaves, structure = jax.tree.flatten(out_shape)
    inputs, outputs = (tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each) for each in (arrays, leaves))
    options = {"num_warps": num_warps, "num_stages": num_stages}
    constants = {**(constexprs or {}), **{name: value for name, value in options.items() if value is not None}}
    variants = _variants(kernel, constants)
    device = _gpu()
    capability = int(device.compute_capability.replace(".", ""))
    launches = tuple(
        _compile(*variant, grid, inputs, outputs, input_output_aliases or {}, capability) for variant in variants
    )
    launch = launches[0] if len(launches) == 1 else _fastest(launches, inputs, device)
    return jax.tree.unflatten(structure, launch(*arrays))


def _gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        raise RuntimeError(
            f"{_OP}: JAX has no CUDA device, and Triton kernels run on no other. Install JAX's CUDA plugin, or give "
            "the CPU a path of its own."
        ) from error


def triton_call_lowering(ctx: Any, kernel_fn: Any, *array_args: Any, grid: Grid, **options: Any) -> Any:
    """`triton_call` for the lowering rule of a primitive, whose abstract values give the types."""

    def call(*arrays: jax.Array) -> Any:
        return triton_call(*arrays, kernel=kernel_fn, out_shape=list(ctx.avals_out), grid=grid, **options)

    return mlir.lower_fun(call, multiple_results=True)(ctx, *array_args)
