"""Routing in plain PyTorch, on the CPU."""

from dataclasses import dataclass

import torch


def random_ids(tokens, experts, topk):
    """Distinct for each token. Expert 1 gets no tokens, if it can be spared."""
    preference = torch.rand(tokens, experts)
    preference[:, 1:2] = -1
    return preference.topk(topk).indices


def mask_of(ids, experts):
    return torch.zeros(len(ids), experts, dtype=torch.bool).scatter(1, ids, True)


@dataclass
class Routes:
    """The token of each row that has one, and the column of its probability."""

    tokens: torch.Tensor
    columns: torch.Tensor
    shape: torch.Size  # Of the probabilities.
    rows: int
    map_type: str

    @classmethod
    def of(cls, routing_map, map_type, rows=-1):
        if map_type == "mask":
            columns, tokens = routing_map.T.nonzero().T
        else:
            places = routing_map.flatten().argsort(stable=True)
            tokens, columns = places // routing_map.shape[1], places % routing_map.shape[1]
        rows = len(tokens) if rows < 0 else rows
        return cls(tokens[:rows], columns[:rows], routing_map.shape, rows, map_type)

    def row_id_map(self):
        table = torch.full(self.shape, -1)
        table[self.tokens, self.columns] = torch.arange(len(self.tokens))
        if self.map_type == "index":
            return table.T.flatten().int()
        experts = (table < 0).int().argsort(stable=True)
        rows = table.gather(1, experts)
        return torch.cat([rows, experts.where(rows >= 0, -1), (rows >= 0).sum(1, keepdim=True)], 1).int()

    def _padded(self, values):
        return torch.cat([values, values.new_zeros(self.rows - len(values), *values.shape[1:])])

    def permute(self, x):
        return self._padded(x[self.tokens])

    def permute_probs(self, probs):
        return self._padded(probs[self.tokens, self.columns])

    def unpermute(self, rows, weights=None):
        if weights is not None:
            rows = rows * self.permute_probs(weights)[:, None]
        return rows.new_zeros(self.shape[0], rows.shape[1]).index_add(0, self.tokens, rows[: len(self.tokens)])


def best(values, count):
    """A mask of the largest in each row, with ties to the lowest index."""
    order = values.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, order[..., :count], True)


def route(logits, topk, pre_softmax=False, groups=None, group_topk=None, scale=None, function="softmax", bias=None):
    scores = logits.sigmoid() if function == "sigmoid" else logits
    scores = scores.softmax(-1) if pre_softmax else scores
    ranked = scores.detach() if bias is None else scores.detach() + bias
    if group_topk:
        grouped = ranked.unflatten(-1, (groups, -1))
        kept = best(grouped.topk(topk // group_topk).values.sum(-1), group_topk)
        ranked = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    mask = best(ranked, topk)
    if function == "softmax" and not pre_softmax:
        probs = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    else:
        probs = scores * mask
    if function == "sigmoid" and topk > 1:
        probs = probs / (probs.sum(-1, keepdim=True) + 1e-20)
    return probs * (1 if scale is None else scale), mask
