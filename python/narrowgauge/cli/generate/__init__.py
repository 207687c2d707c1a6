"""Stream text from a checkpoint of `narrowgauge train`, or from a Llama-architecture model."""

import argparse

from narrowgauge.cli import threads, values
from narrowgauge.cli.recipes import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a training run or its checkpoint, a model's folder, or a Hugging Face id"
    )
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue, or - to read it from standard input")
    parser.add_argument("--max-tokens", type=values.count, default=256, metavar="N", help="new tokens (default: 256)")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past an end-of-text token")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message in the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message before the prompt; implies --chat")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hugging Face model")

    precision = parser.add_argument_group("precision")
    precision.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    precision.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of activations, the cache and unquantized weights (default: bfloat16 on a GPU, float32 on a CPU)",
    )
    precision.add_argument(
        "--recipe", choices=RECIPES, help="quantize the layers' weights once, and their inputs (default: do not)"
    )

    sampling = parser.add_argument_group("sampling", "Decoding is greedy unless one of these is given.")
    sampling.add_argument(
        "--temperature",
        type=values.non_negative_number,
        metavar="T",
        help="divides the logits; 0 is greedy (default: 1)",
    )
    sampling.add_argument("--top-k", type=values.count, metavar="K", help="draw from the K likeliest tokens")
    sampling.add_argument(
        "--top-p", type=values.fraction, metavar="P", help="draw from the fewest tokens whose probability reaches P"
    )
    sampling.add_argument("--seed", type=values.seed, metavar="N", help="seeds the draws (default: a random one)")


def run(args: argparse.Namespace) -> int:
    threads.share_cores()
    from narrowgauge.cli.generate.command import generate

    return generate(args)
