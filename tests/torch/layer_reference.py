"""The layers in plain float64 PyTorch, with FP8 and FP4 as fake quantization. It runs none of the library's code.

Values are rounded to the compute dtype wherever a layer would store them, so that the reference quantizes the same
numbers as the layer does.
"""

import torch
from attention_reference import attend, batch_first, sequences_of
from torch.nn import functional

from support import blocks
from support.references import clamp

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# For each operand of a product: its direction, the slots that a product has there, and which of them is its own.
SLOTS = {"input": ("fwd", 3, 0), "weight": ("fwd", 3, 1), "gradient": ("bwd", 2, 0)}


def is_delayed(recipe):
    return hasattr(recipe, "amax_history_len")


def format_of(recipe, way):
    return E5M2 if way == "bwd" and recipe.fp8_format.name == "HYBRID" else E4M3


def block_kind(recipe, role):
    """How a block recipe quantizes an operand, apart from stochastic rounding. None for the other recipes."""
    name, operand = type(recipe).__name__, {"input": "fwd_inp", "weight": "fwd_weight", "gradient": "bwd_grad"}[role]
    if name == "MXFP8BlockScaling":
        return blocks.Kind(blocks.MXFP8, format_of(recipe, SLOTS[role][0]))
    if name == "Float8BlockScaling":
        options = getattr(recipe, f"fp8_quant_{operand}")
        dim = getattr(recipe, {"input": "x", "weight": "w", "gradient": "grad"}[role] + "_block_scaling_dim")
        fp8 = format_of(recipe, SLOTS[role][0])
        return blocks.Kind(blocks.BLOCK, fp8, dim == 2, options.power_2_scale, options.amax_epsilon)
    if name == "NVFP4BlockScaling":
        options = getattr(recipe, f"fp4_quant_{operand}")
        return blocks.Kind(blocks.NVFP4, square=options.fp4_2d_quantization, hadamard=options.random_hadamard_transform)
    return None


def fake_quantize(x, scale, fp8):
    scale, largest = torch.as_tensor(scale, dtype=torch.float32), torch.finfo(fp8).max
    return (x.float() * scale).clamp(-largest, largest).to(fp8).double() * (1 / scale).double()


def amax_of(x):
    return x.abs().max().item() if x.numel() else 0.0


def scale_for(amax, target, fallback=1.0):
    """The FP32 quotient: that of float64, rounded once more, is the same."""
    return torch.tensor(target / amax if 0 < amax < float("inf") else fallback, dtype=torch.float32).item()


def current_scale(x, fp8, options):
    amax = torch.tensor(max(amax_of(x), options.amax_epsilon), dtype=torch.float32).item()
    scale = scale_for(amax, torch.finfo(fp8).max)
    return 2 ** torch.tensor(scale, dtype=torch.float64).log2().floor().item() if options.power_2_scale else scale


def update_scales(scale, history, recipe, way):
    """Delayed scaling's next scale and history, when row 0 of `history` holds this step's amax."""
    scale, history = scale.clone(), history.clone()
    target = torch.finfo(format_of(recipe, way)).max / 2**recipe.margin
    for slot, (newest, *older) in enumerate(history.T.tolist()):
        if newest != 0:
            amax = newest if recipe.amax_compute_algo == "most_recent" else max([newest, *older])
            scale[slot] = scale_for(amax, target, scale[slot].item())
            history[:, slot] = torch.tensor([0.0, *[*older, newest][1:]])
    return scale, history


class _Function(torch.autograd.Function):
    """Runs `function`, which returns its result and the function that gives its gradients."""

    @staticmethod
    def forward(ctx, function, *tensors):
        result, ctx.gradients = function(*tensors)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return None, *ctx.gradients(gradient)


def clamped_swiglu(a, b, limit=7.0, alpha=1.702):
    a = clamp(a, -torch.inf, limit)
    return a * torch.sigmoid(alpha * a) * (clamp(b, -limit, limit) + 1)


PLAIN_ACTIVATIONS = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x) ** 2,
    "silu": functional.silu,
}
GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS = [*PLAIN_ACTIVATIONS, *GATES, "clamped_swiglu"]


def activate(name, x, parameters):
    if name in PLAIN_ACTIVATIONS:
        return PLAIN_ACTIVATIONS[name](x)
    a, b = x.chunk(2, -1)
    return PLAIN_ACTIVATIONS[GATES[name]](a) * b if name in GATES else clamped_swiglu(a, b, **parameters)


def rotate(x, angles, interleaved):
    """RoPE on [sequence, batch, heads, size]."""
    angles = angles[: len(x)].cpu().double()
    turned, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        partner = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
    else:
        first, second = turned.chunk(2, -1)
        partner = torch.cat((-second, first), -1)
    return torch.cat((turned * angles.cos() + partner * angles.sin(), rest), -1)


def rotate_sequences(x, angles, interleaved, layout, sequences):
    """RoPE in any layout. Positions start again with each of the packed `sequences`."""
    if layout != "thd":
        axis = int(layout == "bshd")
        return rotate(x.transpose(0, axis), angles, interleaved).transpose(0, axis)
    y = x.clone()
    for _, rows in sequences:
        y[rows] = rotate(x[rows, None], angles, interleaved)[:, 0]
    return y


class Reference:
    """One pass of a module that has these constructor `options` and float64 `parameters`.

    `scales` holds delayed scaling's, and `amax` receives what each slot saw; both are keyed by the owning module's
    prefix and the direction. `masks` are dropout's factors. The operand `skipped` is left unquantized.
    """

    def __init__(self, options, parameters, dtype, recipe=None, scales=None, masks=None, skipped=None):
        self.options, self.parameters, self.dtype, self.recipe = options, parameters, dtype, recipe
        self.scales, self.masks, self.skipped = scales or {}, masks or {}, skipped
        self.amax = {}
        self.operands = []

    def __call__(self, kind, x, **keywords):
        run = {
            "LayerNorm": lambda x: [self._stored(self._norm(x, "", rms=False))],
            "RMSNorm": lambda x: [self._stored(self._norm(x, "", rms=True))],
            "Linear": lambda x: self._linear(x, "", False, self.options.get("return_bias")),
            "LayerNormLinear": lambda x: self._linear(x, "", True, self.options.get("return_bias")),
            "LayerNormMLP": self._mlp,
            "MultiheadAttention": self._attention,
            "TransformerLayer": self._layer,
        }[kind]
        return run(self._stored(x), **keywords)

    def _round(self, x):
        return x.to(self.dtype).double()

    def _stored(self, x):
        return _Function.apply(lambda x: (self._round(x), lambda gradient: [self._round(gradient)]), x)

    def _quantize(self, x, owner, index, role):
        if self.recipe is None:
            return self._round(x)
        way, width, offset = SLOTS[role]
        fp8, slot = format_of(self.recipe, way), width * index + offset
        if is_delayed(self.recipe):
            self.amax[owner, way, slot] = amax_of(x)
            scale = self.scales[owner, way][slot] if (owner, way) in self.scales else 1.0
        else:
            x = x if role == "weight" else self._round(x)
            name = {"input": "fwd_inp", "weight": "fwd_weight", "gradient": "bwd_grad"}[role]
            scale = current_scale(x, fp8, getattr(self.recipe, f"fp8_quant_{name}"))
        self.operands.append((owner, index, role))
        return x if self.skipped == (owner, index, role) else fake_quantize(x, scale, fp8)

    def _orientations(self, x, owner, index, role):
        """The operand for the products that sum over its columns, and its transpose for those over its rows."""
        kind = block_kind(self.recipe, role)
        if kind is None:
            values = self._quantize(x, owner, index, role)
            return values, values.T
        self.operands.append((owner, index, role))
        x = x.detach().float() if role == "weight" else x.detach().to(self.dtype)
        return blocks.quantized(x, kind).values(), blocks.quantized(x, kind, columnwise=True).values()

    def _product(self, x, weight, bias, owner, index=0):
        def product(x, weight, bias):
            x, x_transposed = self._orientations(x, owner, index, "input")
            weight, weight_transposed = self._orientations(weight, owner, index, "weight")

            def gradients(gradient):
                rows, columns = self._orientations(gradient, owner, index, "gradient")
                return self._round(rows @ weight_transposed.T), columns @ x_transposed.T, gradient.sum(0)

            return self._round(x @ weight.T + self._round(bias)), gradients

        bias = weight.new_zeros(len(weight)) if bias is None else bias
        y = _Function.apply(product, x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, bias)
        return y.reshape(*x.shape[:-1], len(weight))

    def _stacked(self, owner, suffix):
        """A weight or a bias, from its parts in the order that they were asked for."""
        parts = self.options.get("parameters_split") or ("query", "key", "value")
        names = [owner + suffix, *(f"{owner}{part}_{suffix}" for part in parts)]
        found = [self.parameters[name] for name in names if name in self.parameters]
        return torch.cat(found) if found else None

    def _norm(self, x, prefix, rms):
        gamma = self.parameters[prefix + "weight"] + self.options.get("zero_centered_gamma", False)
        eps = self.options.get("eps", self.options.get("layernorm_epsilon", 1e-5))
        if rms:
            return functional.rms_norm(x, gamma.shape, gamma, eps)
        return functional.layer_norm(x, gamma.shape, gamma, self.parameters[prefix + "bias"], eps)

    def _input_norm(self, x, owner):
        """The norm's output, and a list that holds it if it is also a result."""
        y = self._norm(x, owner + "layer_norm_", self.options.get("normalization") == "RMSNorm")
        if not any(map(self.options.get, ("return_layernorm_output", "apply_residual_connection_post_layernorm"))):
            return y, []
        y = self._stored(y)
        return y, [y]

    def _last_product(self, x, weight, bias, owner, index, return_bias):
        if return_bias:
            return [self._product(x, weight, None, owner, index), x.new_empty(0) if bias is None else bias]
        return [self._product(x, weight, bias, owner, index)]

    def _linear(self, x, owner, has_norm, return_bias=False):
        x, extra = self._input_norm(x, owner) if has_norm else (x, [])
        weight, bias = self._stacked(owner, "weight"), self._stacked(owner, "bias")
        return self._last_product(x, weight, bias, owner, 0, return_bias) + extra

    def _mlp(self, x, owner=""):
        x, extra = self._input_norm(x, owner)
        w1, b1, w2, b2 = (self.parameters.get(f"{owner}fc{i}_{kind}") for i in (1, 2) for kind in ("weight", "bias"))
        hidden = self._product(x, w1, b1, owner)
        hidden = activate(self.options.get("activation", "gelu"), hidden, self.options.get("activation_params", {}))
        return self._last_product(hidden, w2, b2, owner, 1, self.options.get("return_bias")) + extra

    def _split_heads(self, packed, heads):
        groups = self.options.get("num_gqa_groups", self.options["num_attention_heads"])
        size = packed.shape[-1] // (heads + 2 * groups)
        if self.options.get("fuse_qkv_params") and self.options.get("qkv_weight_interleaved", True):
            packed = packed.unflatten(-1, (groups, heads // groups + 2, size))
            return packed[..., :-2, :].flatten(-3, -2), packed[..., -2, :], packed[..., -1, :]
        return packed.unflatten(-1, (heads + 2 * groups, size)).split((heads, groups, groups), -2)

    def _project_heads(self, x, owner, encoder_output):
        """Queries, keys and values, and a list that holds the norm's output if it is a result."""
        names = ("layernorm_qkv.", "qkv.") if encoder_output is None else ("layernorm_query.", "query_layer.")
        has_norm, heads = owner + names[0] + "layer_norm_weight" in self.parameters, self.options["num_attention_heads"]
        projected, *extra = self._linear(x, owner + names[not has_norm], has_norm)
        if encoder_output is None:
            return *self._split_heads(projected, heads), extra
        (key_value,) = self._linear(self._stored(encoder_output.cpu().double()), owner + "key_value.", False)
        return projected.unflatten(-1, (heads, -1)), *self._split_heads(key_value, 0)[1:], extra

    def _head_norm(self, x, prefix, before_rope):
        kind, eps = self.options.get("qk_norm_type"), self.options.get("qk_norm_eps", 1e-6)
        if kind is None or before_rope != self.options.get("qk_norm_before_rope", False):
            return x
        if kind == "L2Normalization":
            return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()
        gamma = self.parameters[prefix + "weight"]
        if kind == "RMSNorm":
            return functional.rms_norm(x, gamma.shape, gamma, eps)
        return functional.layer_norm(x, gamma.shape, gamma, self.parameters[prefix + "bias"], eps)

    def _option(self, keywords, name, default=None):
        """A call's own, or else the module's."""
        return keywords.get(name) or self.options.get(name) or default

    def _attention(self, x, **keywords):
        mask_type, window = self._option(keywords, "attn_mask_type", "causal"), self._option(keywords, "window_size")
        return self._attention_block(x, "", mask_type, window, keywords)

    def _attention_block(self, x, owner, mask_type, window, keywords):
        options, encoder_output = self.options, keywords.get("encoder_output")
        layout, cross = options.get("qkv_format", options.get("attn_input_format", "sbhd")), encoder_output is not None
        query, key, value, extra = self._project_heads(x, owner, encoder_output)
        sequences = sequences_of(batch_first(query, layout), batch_first(key, layout), layout, "", keywords, cross)
        tables = keywords.get("rotary_pos_emb")
        tables = tables if isinstance(tables, tuple) else (tables, tables)

        def prepare(heads, side):
            norm = owner + ("q_norm.", "k_norm.")[side]
            heads = self._head_norm(heads, norm, before_rope=True)
            if tables[side] is not None:
                interleaved = options.get("rotary_pos_interleaved")
                heads = rotate_sequences(heads, tables[side], interleaved, layout, sequences[side])
            return self._stored(self._head_norm(heads, norm, before_rope=False))

        sinks = self.parameters.get(owner + "core_attention.softmax_offset")
        if options.get("softmax_type") == "off-by-one":
            sinks = query.new_zeros(query.shape[-2])
        heads = prepare(query, 0), prepare(key, 1), self._stored(value)
        factors = self.masks.get("attention")
        context, _ = attend(*heads, layout, mask_type, window, keywords, cross, sinks=sinks, factors=factors)
        return self._linear(self._stored(context), owner + "proj.", False, options.get("return_bias")) + extra

    def _add(self, x, results, mask):
        """A child's `results` are its output, and its norm's if that is the residual."""
        out, residual = (*results, x)[:2]
        return self._stored(residual + out * self.masks.get(mask, 1))

    def _layer(self, x, **keywords):
        options, decodes = self.options, self.options.get("layer_type") == "decoder"
        own = {name: value for name, value in keywords.items() if not (decodes and ("_kv" in name or "enc" in name))}
        mask_type = self._option(keywords, "self_attn_mask_type", "causal")
        attended = self._attention_block(x, "self_attention.", mask_type, self._option(keywords, "window_size"), own)
        if options.get("parallel_attention_mlp"):
            return [self._add(x, [attended[0] + self._mlp(x, "layernorm_mlp.")[0]], "first")]
        x = self._add(x, attended, "first")
        if decodes:
            mask_type = self._option(keywords, "enc_dec_attn_mask_type", "no_mask")
            window = self._option(keywords, "enc_dec_window_size")
            keywords["attention_mask"] = keywords.get("enc_dec_attn_mask")
            x = self._add(x, self._attention_block(x, "inter_attention.", mask_type, window, keywords), "cross")
        x = self._add(x, self._mlp(x, "layernorm_mlp."), "second")
        if options.get("output_layernorm"):
            x = self._stored(self._norm(x, "layernorm.", options.get("normalization") == "RMSNorm"))
        return [x]
