"""The manual's C fragments compile against the headers. examples/fp8_linear.c is the whole program, which runs."""

import re
import subprocess
from pathlib import Path

import narrowgauge
from support import manual

# What the fragments take as given. Any other name whose address they take is a tensor.
GIVEN = {
    "stream": "ng_stream",
    "weight": "ng_operand",
    "k": "ng_fp8_heads",
    "v": "ng_fp8_heads",
    "m": "int64_t",
    "n": "int64_t",
    "max_seqlen": "int64_t",
    "pointers_to_8_weights": "const DLTensor**",
    "options": "ng_attention_options",
}
GIVEN_BY_PAGE = {"docs/fp8-attention.md": {"grad_out": "ng_fp8_heads"}}


def as_function(index, block):
    given = (
        dict.fromkeys(re.findall(r"(?<!&)&(\w+)", block.text), "DLTensor") | GIVEN | GIVEN_BY_PAGE.get(block.page, {})
    )
    parameters = ", ".join(f"{kind} {name}" for name, kind in given.items())
    return f'void fragment{index}({parameters}) {{{{\n#line {block.line + 1} "{block.page}"\n{block.text}}}}}\n'


def test_the_fragments_compile():
    blocks = [block for page in manual.PAGES for block in manual.blocks(page, "c")]
    assert blocks
    source = "#include <narrowgauge/narrowgauge.h>\n#include <stdio.h>\n"
    source += "".join(as_function(index, block) for index, block in enumerate(blocks))
    include = Path(narrowgauge.__file__).with_name("include")
    command = ["cc", "-std=c99", "-pedantic", "-Werror", "-fsyntax-only", "-I", include, "-x", "c", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
