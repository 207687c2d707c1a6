"""The base of the layers that have matrix products, and the running of their block on one rank or several."""

from collections.abc import Callable
from typing import Any

import paddle

from narrowgauge import _arguments, _modes, _paths, _specs
from narrowgauge.paddle import _custom, _parallel, _settings
from narrowgauge.paddle._blocks import Blocks, Product
from narrowgauge.paddle._call import Call, add_random_state
from narrowgauge.paddle._layer import NATIVE, Attribute, Layer, RecipeLayer
from narrowgauge.paddle._parallel import Ranks
from narrowgauge.paddle._plans import plain
from narrowgauge.recipe import CustomRecipe


class ProductLayer(RecipeLayer):
    """A layer with a weight cache, a share of its weights, and perhaps a norm before them."""

    normalization: str | None = None
    return_layernorm_output = False

    def __init__(self, products: int, backend: str, params_dtype: Any, fuse_wgrad_accumulation: bool) -> None:
        super().__init__(products, backend, params_dtype)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._ranks = Ranks()
        self._names: list[tuple[str, str]] = []  # Of each product's weight and bias,
        self._modes: list[str | None] = []  # and how it is sharded, if it is.
        self._custom_recipes: dict[int, tuple[CustomRecipe, _specs.Recipe]] = {}  # By product.
        self._weight_caches: dict[int, tuple[_specs.Quantizer, paddle.Tensor]] = {}

    @property
    def tp_size(self) -> int:
        return self._ranks.size

    def _add_layer_norm(self, size: int, eps: float, normalization: str, zero_centered: bool, returned: bool) -> None:
        _arguments.choose(self._op, "normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization = normalization
        self.eps = _arguments.number(self._op, "eps", eps, least=0)
        self.zero_centered_gamma = zero_centered
        self.return_layernorm_output = returned
        self.ln_weight = self._constant(size, 0.0 if zero_centered else 1.0)
        self.ln_bias = None if normalization == "RMSNorm" else self._constant(size, 0.0)
        if self._ranks.sequence_parallel:
            _parallel.mark_sequence_parallel(self.ln_weight, self.ln_bias)

    def _add_product(
        self, prefix: str, inputs: int, outputs: int, weight_attr: Attribute, bias_attr: Attribute, mode: str | None
    ) -> None:
        """The sizes are this rank's. `mode` is "column" or "row" if those are shares."""
        if weight_attr is False:
            raise ValueError(
                f"{self._op}: weight_attr is False, but a product needs a weight. Pass a ParamAttr or None."
            )
        mode, transposed = mode if self._ranks.size > 1 else None, self.backend != NATIVE
        shard_generator = self._ranks.generator(_parallel.SHARD_GENERATOR)
        with _parallel.using_generator(self._op, shard_generator):
            weight = self.create_parameter(
                [inputs, outputs] if transposed else [outputs, inputs], weight_attr, self._dtype
            )
        with _parallel.using_generator(self._op, shard_generator if mode == "column" else None):
            bias = None if bias_attr is False else self._constant(outputs, 0.0, bias_attr)
        if mode is not None:
            _parallel.mark_shard(weight, int((mode == "row") != transposed))
        if mode == "column":
            _parallel.mark_shard(bias, 0)
        elif self._ranks.sequence_parallel:
            _parallel.mark_sequence_parallel(bias)
        self._names.append((prefix + "weight", prefix + "bias"))
        self._modes.append(mode)
        setattr(self, prefix + "weight", weight)
        setattr(self, prefix + "bias", bias)

    def _prepare_to_load(self, prefix: str) -> dict[str, paddle.Tensor]:
        self._weight_caches.clear()
        return super()._prepare_to_load(prefix)

    def _describe_layer_norm(self, blocks: Blocks) -> _specs.Norm | None:
        if self.normalization is None:
            return None
        gamma, beta = blocks.add("ln_weight", self.ln_weight), blocks.add_optional("ln_bias", self.ln_bias)
        return _specs.Norm(self.normalization == "RMSNorm", gamma, beta, self.eps, bool(self.zero_centered_gamma))

    def _describe_product(self, blocks: Blocks, index: int = 0) -> _specs.Linear:
        mode, (weight_name, bias_name) = blocks.mode, self._names[index]
        self._check_recomputation(mode)
        own_recipe = None
        if mode.spec and isinstance(mode.recipe, CustomRecipe):
            own_recipe = _modes.kept_custom_spec(self._custom_recipes, index, mode.recipe, _custom.describe)
        elif mode.spec:
            _paths.log(mode.spec, _settings.gpu_index(blocks.place), str(blocks.place))
        recipe = own_recipe or mode.spec
        weight = getattr(self, weight_name)
        part = _specs.WeightPart(blocks.add(weight_name, weight), None)
        # Each rank's output of a row-parallel product is a term of a sum, which the bias joins once.
        bias = None if self._modes[index] == "row" else getattr(self, bias_name)
        biases = () if bias is None else (blocks.add(bias_name, bias),)
        state, backward_state = self._add_states(blocks)
        fills_cache, cache = self._describe_cache(blocks, index, recipe.weight if recipe else _specs.UNQUANTIZED)
        rounds_gradient = bool(recipe and recipe.grad_output.stochastic)
        blocks.backward.products.append(Product(backward_state, rounds_gradient, self._if_accumulating(weight)))
        stochastic = recipe and (recipe.input.stochastic or recipe.weight.stochastic)
        noise = add_random_state(blocks, blocks.place) if stochastic else None
        described = _specs.Weight((part,), self.backend != NATIVE, fills_cache, cache)
        return _specs.Linear(described, biases, state, index, False, False, noise, own_recipe)

    def _if_accumulating(self, weight: paddle.Tensor) -> paddle.Tensor | None:
        if not (self.fuse_wgrad_accumulation and weight.requires_grad and paddle.is_grad_enabled()):
            return None
        if not hasattr(weight, "main_grad"):
            raise ValueError(
                f"{self._op}: fuse_wgrad_accumulation is True, but a weight has no main_grad. "
                f"Set weight.main_grad to a tensor of shape {list(weight.shape)}."
            )
        return weight

    def _describe_cache(
        self, blocks: Blocks, index: int, quantizer: _specs.Quantizer
    ) -> tuple[bool, _specs.Slot | None]:
        """Whether the pass leaves the quantized weight in a cache, or else where it finds it, if it is cached."""
        caches = self._weight_caches
        if blocks.is_first_microbatch and not blocks.is_repeat:
            caches.pop(index, None)  # The weight has changed since.
        if quantizer == _specs.UNQUANTIZED or blocks.is_first_microbatch is None:
            return False, None
        made_by, cache = blocks.as_at_first(lambda: caches.get(index, (None, None)))
        if cache is not None and made_by == quantizer and cache.place == blocks.place:
            return False, blocks.add("the weight cache", cache)
        blocks.cache_stores.append(lambda filled: caches.__setitem__(index, (quantizer, filled)))
        return True, None


def as_sequences(op: str, x: paddle.Tensor, length: int | None) -> paddle.Tensor:
    """Attention takes [batch, length, hidden], or the same with its first two axes merged."""
    if plain(op, "the input", x).ndim != 2:
        return x
    if length is None or x.shape[0] % length:
        raise ValueError(
            f"{op}: the input has shape {list(x.shape)} and max_sequence_length is {length}. Pass [batch, length, "
            "hidden], or give the length of each sequence as max_sequence_length."
        )
    return x.reshape([x.shape[0] // length, length, x.shape[1]])


def run_block(
    layer: Layer,
    x: paddle.Tensor,
    is_first_microbatch: bool | None,
    describe: Callable[[Blocks], _specs.Block],
    ends: tuple[ProductLayer, ProductLayer],
    arrange: Callable[[paddle.Tensor], paddle.Tensor] | None = None,
) -> Any:
    """Returns the block's output, and then the norm's if that is asked for.

    `ends` own the first product and the last, and `describe` gives all but the first one's norm. `arrange` gives the
    input other leading axes. On one rank the block is one pass. On several, it is cut at its collectives:

        norm | gather | products | sum | bias
    """
    (first, last), op = ends, layer._op
    norm_output = None
    gathers = first._modes[0] == "column"
    if gathers:
        if first.normalization is not None:
            blocks = layer._start(x)
            x = norm_output = blocks.run_chain([_specs.Block((), first._describe_layer_norm(blocks))])[0]
        x = first._ranks.enter(op, plain(op, "the input", x))

    arranged = arrange(x) if arrange else x
    blocks = layer._start(arranged, is_first_microbatch)
    block = describe(blocks)
    if not gathers:
        returned = bool(first.return_layernorm_output)
        block = block._replace(norm=first._describe_layer_norm(blocks), return_norm_output=returned)
    out, *further = (y if arranged is x else y.flatten(0, 1) for y in blocks.run_chain([block]))

    if last._modes[-1] == "row":
        out = last._ranks.leave(op, out)
        if (bias := getattr(last, last._names[-1][1])) is not None:
            call = Call(op, "the output", out)
            (out,) = call(_specs.BiasDropoutAddPass(0, call.add("bias", bias), None, None))
    return (out, norm_output if gathers else further[0]) if first.return_layernorm_output else out
