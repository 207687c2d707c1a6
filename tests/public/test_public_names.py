"""No public name goes, or changes so that a program could fail. `python tests/public/surface.py` records new ones."""

import pkgutil
import re

import pytest
import surface

import narrowgauge
from support.paddle_import import ON_ONE_WORKER, load


def check_list(which):
    recorded, current = surface.recorded(which), surface.current(which)
    assert surface.breaks(which, recorded, current) == []
    assert current.keys() == recorded.keys(), "Record new names, or make them private."


@pytest.mark.parametrize("which", [each for each in surface.LISTS if each != "paddle"])
def test_the_recorded_names_still_serve(which):
    check_list(which)


@ON_ONE_WORKER
def test_paddles_recorded_names_still_serve():
    load("narrowgauge.paddle")
    check_list("paddle")


def test_every_package_at_the_top_is_recorded_or_private():
    found = {each.name for each in pkgutil.iter_modules(narrowgauge.__path__, "narrowgauge.") if "._" not in each.name}
    assert found - {"narrowgauge.cli"} <= {name for names in surface.MODULES.values() for name in names}


def test_every_name_in_the_c_headers_is_read():
    code = re.sub(r"//.*", "", "".join(header.read_text() for header in surface.HEADERS.glob("*.h")))
    names = set(re.findall(r"\b(?:ng_|NG_(?!VERSION))\w+", code))
    assert names == {name.removeprefix("struct ") for name in surface.current("c")}


def test_c_declarations_are_read_without_their_parameters_names():
    header = """
        #define NG_LIMIT 16
        typedef int32_t ng_kind;
        enum { NG_A = 1, NG_B };  // A comment (with brackets);
        typedef struct ng_options {
          size_t struct_size;
          const DLTensor* bias;
        } ng_options;
        ng_status ng_op(const DLTensor* const* x,
                        ng_stream stream);
    """
    assert dict(surface.c_entries(re.sub(r"(?m)^ +", "", header))) == {
        "NG_LIMIT": " = 16",
        "ng_kind": " = int32_t",
        "NG_A": " = 1",
        "NG_B": " = 2",
        "struct ng_options": " {size_t struct_size; const DLTensor* bias;}",
        "ng_op": "(const DLTensor* const*, ng_stream) -> ng_status",
    }


@pytest.mark.parametrize(
    ("which", "old", "new", "serves"),
    [
        ("torch", "(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("torch", "(a, *, b)", "(a=0, b=1)", True),
        ("torch", "(*, a=1, b=2)", "(*, b=2, a=1)", True),
        ("torch", "", "(a)", True),
        ("torch", "(a, b=1)", "(a, c=2, b=1)", False),
        ("torch", "(a, b=1)", "(a, b=2)", False),
        ("torch", "(a, b=1)", "(a, b)", False),
        ("torch", "(a, b=1)", "(a, *, b=1)", False),
        ("torch", "(a, b=1)", "(x, b=1)", False),
        ("torch", "(a)", "(a, /)", False),
        ("torch", "(a)", "(a, *, b)", False),
        ("torch", "(a, *, b=1)", "(a)", False),
        ("torch", "(a, *rest)", "(a, b=1, *rest)", False),
        ("torch", "(a, **options)", "(a)", False),
        ("torch", "(a)", "", False),
        ("command_line", " {a, b}", " {a, c, b}", True),
        ("command_line", " {a, b}", " {...}", True),
        ("command_line", " {a, b}", " {a}", False),
        ("command_line", " {...}", " {a}", False),
        ("command_line", "", " {...}", False),
        ("c", " {int a;}", " {int a; int b;}", True),
        ("c", " {int a;}", " {int b; int a;}", False),
        ("c", "(int) -> int", "(int, int) -> int", False),
        ("c", " = 1", " = 12", False),
    ],
)
def test_what_counts_as_a_break(which, old, new, serves):
    assert (surface.breaks(which, {"name": old}, {"name": new, "added": ""}) == []) == serves


def test_a_name_that_goes_is_a_break():
    assert surface.breaks("torch", {"name": "()"}, {}) == ["name is gone"]
