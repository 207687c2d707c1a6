"""Prints the table of docs/distributed.md: what one GPU holds and sends in a step. It is arithmetic, and times nothing.

Both plans use delayed scaling, BF16 activations, tensor and sequence parallelism within a node, and FSDP2 across nodes.
"""

from typing import NamedTuple

GB = 1e9
# By kind of Hyena layer: the tokens of a halo, and the modes of a state.
HYENA = {"short": (8, 0), "medium": (129, 0), "long": (2, 16)}


class Plan(NamedTuple):
    hidden: int
    ffn: int  # Of a gated MLP.
    keys: int  # The width of all key heads.
    attentions: int
    hyenas: int  # Of each kind.
    ends: int  # The parameters of the embedding and the head.
    vocabulary: int
    length: int
    sequences: int  # Of each data-parallel rank.
    tensor: int
    context: int
    data: int

    @property
    def layers(self) -> int:
        return self.attentions + len(HYENA) * self.hyenas

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * self.hidden + 2 * self.keys + 3 * self.ffn)

    @property
    def held_for_a_token(self) -> int:
        """By a layer: in BF16, two inputs, QKV, attention's output and the gates; in FP8, four products' inputs."""
        return 2 * (4 * self.hidden + 2 * self.keys + 2 * self.ffn) + 3 * self.hidden + self.ffn

    @property
    def tokens(self) -> int:
        """Those of one tensor-parallel group."""
        return self.sequences * self.length // self.context

    def memory(self) -> dict[str, float]:
        parameters, held = self.layers * self.layer_weights + self.ends, self.tokens * self.held_for_a_token
        whole = {
            "FP32 shards, their gradients and Adam's moments": 16 * parameters / (self.context * self.data),
            "Gathered weights, and gradients before they are reduced": 8 * (self.layer_weights + self.ends),
            "Activations that the layers hold": self.layers * held,
            "Logits and their gradient": 4 * self.tokens * self.vocabulary,
        }
        working = 2.3 * held / self.tensor + 4 * self.tokens * self.hidden
        return {name: size / self.tensor for name, size in whole.items()} | {"One layer's working memory": working}

    def traffic(self) -> dict[str, float]:
        weights, ends = self.layers * self.layer_weights / self.tensor, self.ends / self.tensor
        channels, shards = self.hidden // self.tensor, others(self.context * self.data)
        ring = 3 / 4 * (self.context - 1) * 2 * self.tokens * self.keys / self.tensor * (2 + 2 + 2)
        halos = sum(2 * 2 * 3 * channels * tokens * 2 for tokens, _ in HYENA.values())
        states = sum((self.context - 1) * 2 * 2 * channels * modes * 4 for _, modes in HYENA.values())
        return {
            "Tensor parallelism, within a node": self.layers * others(self.tensor) * 14 * self.tokens * self.hidden,
            "FSDP2's two gathers": shards * 2 * (weights + 2 * ends),
            "FSDP2's reduce-scatter, in FP32": shards * 4 * (weights + ends),
            "Attention's ring": self.attentions * ring,
            "Hyena's halos and states": self.hyenas * self.sequences * (halos + states),
        }

    def operations(self) -> float:
        """Attention is causal, and its backward pass has five products to the forward's two."""
        products = 6 * (self.layers * self.layer_weights + self.vocabulary * self.hidden)
        return (products + self.attentions * 7 * self.length * self.hidden) * self.tokens / self.tensor


PLANS = {
    "Llama 3 70B": Plan(8192, 28672, 1024, 80, 0, 2 * 128256 * 8192, 128256, 8192, 2, tensor=8, context=1, data=128),
    "Evo 2 40B": Plan(8192, 22528, 8192, 8, 14, 512 * 8192, 512, 1 << 20, 1, tensor=8, context=32, data=1),
}


def others(ranks: int) -> float:
    return (ranks - 1) / ranks


def column(plan: Plan) -> dict[str, str]:
    memory, traffic = plan.memory(), plan.traffic()
    between_nodes = sum([*traffic.values()][1:])
    sizes = memory | {"**Memory in all**": sum(memory.values())} | traffic | {"**Sent between nodes**": between_nodes}
    return {
        "GPUs": f"{plan.tensor * plan.context * plan.data:,}",
        "Tensor × context × data ranks": f"{plan.tensor} × {plan.context} × {plan.data}",
        "Tokens a step, on all GPUs": f"{plan.sequences * plan.length * plan.data:,}",
        "Parameters, billions": f"{(plan.layers * plan.layer_weights + plan.ends) / 1e9:.1f}",
        **{f"{name}, GB": f"{size / GB:.2f}" if size else "" for name, size in sizes.items()},
        "Arithmetic, PFLOP": f"{plan.operations() / 1e15:.2f}",
        "**Between nodes, GB for each PFLOP**": f"{between_nodes / GB / (plan.operations() / 1e15):.0f}",
    }


def table() -> str:
    columns = [column(plan) for plan in PLANS.values()]
    rows = [["", *PLANS], *([name, *(each[name] for each in columns)] for name in columns[0])]
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---|" + "--:|" * len(PLANS), *body])


if __name__ == "__main__":
    print(table())
