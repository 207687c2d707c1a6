"""Attention in float64, one sequence at a time, from the modules' keywords. It runs none of the library's code."""

from itertools import pairwise

import torch


def paper_slopes(heads):
    power = 1 << (heads.bit_length() - 1)
    exponents = [8 * k / power for k in range(1, power + 1)] + [4 * k / power for k in range(1, 2 * (heads - power), 2)]
    return 2 ** -torch.tensor(exponents, dtype=torch.float64)


def batch_first(x, layout):
    return x[None] if layout == "thd" else x.transpose(0, 1) if layout == "sbhd" else x


def real_rows(x, layout, padding, offsets, padded_offsets):
    """For each sequence of a batch-first tensor: its index in the batch, and its rows."""
    if padding is not None:
        return [(i, (~row.cpu()).nonzero()[:, 0]) for i, row in enumerate(padding[:, 0, 0])]
    if offsets is None:
        return [(i, torch.arange(x.shape[1])) for i in range(len(x))]
    lengths = [end - start for start, end in pairwise(offsets.tolist())]
    if layout != "thd":
        return [(i, torch.arange(length)) for i, length in enumerate(lengths)]
    starts = (offsets if padded_offsets is None else padded_offsets).tolist()
    return [(0, start + torch.arange(length)) for start, length in zip(starts, lengths, strict=False)]


def sequences_of(query, key, layout, mask_type, keywords, cross):
    """The real rows of the queries, and those of the keys."""
    mask = keywords.get("attention_mask") if "padding" in mask_type else None
    masks = mask if isinstance(mask, tuple) else (mask, mask)
    of_queries = keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_q_padded")
    of_keys = keywords.get("cu_seqlens_kv"), keywords.get("cu_seqlens_kv_padded")
    of_keys = of_queries if of_keys[0] is None and not cross else of_keys
    return real_rows(query, layout, masks[0], *of_queries), real_rows(key, layout, masks[1], *of_keys)


def _block(scores, sequence, rows, columns):
    """One sequence's part of a mask or a bias."""
    scores = scores.cpu()[(None,) * (4 - scores.ndim)]
    part = scores[sequence % len(scores)]
    return part[:, rows % part.shape[1]][:, :, columns % part.shape[2]]


def attend(query, key, value, layout, mask_type, window, keywords, cross=False, scale=None, sinks=None, factors=None):
    """The output with its heads merged, and each head's largest score. `factors` are dropout's."""
    query, key, value = (batch_first(x, layout) for x in (query, key, value))
    heads, bias_type = query.shape[2], keywords.get("core_attention_bias_type", "no_bias")
    key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    left, right = window or (-1, -1)
    right = 0 if "causal" in mask_type else right

    # Every input has a gradient, even in an empty batch.
    out = query.new_zeros(*query.shape[:3], value.shape[-1]) + 0 * (query.sum() + key.sum() + value.sum())
    largest = torch.full((heads,), -torch.inf, dtype=torch.float64)
    sequences = zip(*sequences_of(query, key, layout, mask_type, keywords, cross), strict=True)
    for sequence, ((batch, rows), (_, columns)) in enumerate(sequences):
        i, j = rows - rows[:1], columns - columns[:1]
        place = (sequence, i, j) if layout == "thd" else (sequence, rows, columns)
        diagonal = 0 if mask_type in ("causal", "padding_causal") else int((j[-1:] + 1).sum() - (i[-1:] + 1).sum())
        distance = j - (i[:, None] + diagonal)

        scores = torch.einsum("qhd,khd->hqk", query[batch, rows], key[batch, columns]) * scale
        if bias_type == "alibi":
            slopes = keywords.get("alibi_slopes")
            slopes = paper_slopes(heads) if slopes is None else slopes.cpu().double()
            scores = scores - (slopes[sequence] if slopes.ndim == 2 else slopes)[:, None, None] * distance.abs()
        elif bias_type != "no_bias":
            factor = scale if bias_type == "pre_scale_bias" else 1
            scores = scores + factor * _block(keywords["core_attention_bias"], *place)
        hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
        if mask_type == "arbitrary":
            hidden = hidden | _block(keywords["attention_mask"], *place)
        scores = scores.masked_fill(hidden, -torch.inf)
        if scores.numel():
            largest = largest.maximum(scores.detach().amax((1, 2)))

        # One more column takes the sink's share, or all of a row that sees no key.
        extra = torch.full((heads,), -1e300, dtype=torch.float64) if sinks is None else sinks
        weights = torch.cat((scores, extra[:, None, None].expand(heads, len(rows), 1)), -1).softmax(-1)[..., :-1]
        weights = weights if factors is None else weights * _block(factors, *place)
        out[batch, rows] = torch.einsum("hqk,khd->qhd", weights, value[batch, columns])
    out = out.flatten(2)
    return out[0] if layout == "thd" else batch_first(out, layout), largest
