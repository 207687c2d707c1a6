"""The public names as they are now, and the lists that record them.

    python tests/public/surface.py

adds what is new to the lists. It refuses to record a break, unless it is given --allow-breaks.
"""

import argparse
import ast
import enum
import importlib
import inspect
import re
import sys
import types
from pathlib import Path

HERE = Path(__file__).parent
HEADERS = HERE.parents[1] / "include" / "narrowgauge"
# A module that one of these has in its `__all__` is public too.
MODULES = {
    "common": ["narrowgauge", "narrowgauge.recipe", "narrowgauge.data", "narrowgauge.compat"],
    "torch": ["narrowgauge.torch", "narrowgauge.compat.vortex"],
    "jax": ["narrowgauge.jax", "narrowgauge.jax.triton_extensions", "narrowgauge.jax.flax.module"],
    "paddle": ["narrowgauge.paddle"],
}
LISTS = [*MODULES, "command_line", "c"]
# Programs get these classes' objects from the library and never build one, so their constructors are private.
HANDED_OUT = re.compile(
    r".*(Tensor|TensorStorage|\.(AttentionBackends|AttentionQuantizerSet|Chunk|Inspector|ManualOffloadSynchronizer"
    r"|OperationContext|Recipe|Report|Row|SequenceDescriptor|Statistics|TokenRoutes|quantize\.Quantizer))"
)
# Methods that are ours only so that the framework can call them.
HOOKS = {"extra_repr", "register_parameter"}


def _default(value):
    """Source that is the same under every version of Python and of the frameworks."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value) is tuple:
        return f"({', '.join(map(_default, value))}{',' * (len(value) == 1)})"
    if value is None or isinstance(value, bool | int | float | str) or type(value).__name__ == "dtype":
        return repr(value)
    if isinstance(value, type):
        return value.__name__
    return "..."


class _Source(str):
    __repr__ = str.__str__


def _signature(function, skip=0):
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Source(_default(each.default))
        )
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(parameters))


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "narrowgauge"


def _class_entries(name, cls):
    if issubclass(cls, enum.Enum):
        yield name, ""
        yield from ((f"{name}.{member}", "") for member in cls.__members__)
    else:
        builder = next(each for each in cls.__mro__ if {"__init__", "__new__"} & vars(each).keys())
        yield name, _signature(cls) if _is_ours(builder) and not HANDED_OUT.fullmatch(name) else ""
        yield from ((f"{name}.{field}", "") for field in getattr(cls, "_fields", ()))
    own = {member for each in cls.__mro__ if _is_ours(each) for member in vars(each)} - HOOKS
    for member in sorted(member for member in own if not member.startswith("_") or member == "__call__"):
        value = inspect.getattr_static(cls, member)
        if isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member}", _signature(getattr(cls, member))
        elif inspect.isfunction(value):
            yield f"{name}.{member}", _signature(value, skip=1)
        elif isinstance(value, property):
            yield f"{name}.{member}", ""


def _module_entries(module, prefix, seen):
    """Submodules come last, so that an object is described under its shortest name."""
    for short in sorted(module.__all__, key=lambda short: isinstance(getattr(module, short), types.ModuleType)):
        name, value = f"{prefix}.{short}", getattr(module, short)
        if isinstance(value, types.ModuleType):
            yield name, ""
            if value.__name__ == name:
                yield from _module_entries(value, name, seen)
        elif not callable(value):
            yield name, ""
        elif isinstance(value, type) and (first := seen.setdefault(value, name)) != name:
            yield name, f" = {first}"
        elif isinstance(value, type):
            yield from _class_entries(name, value)
        else:
            yield name, _signature(value)


def _python_entries(modules):
    seen = {}
    for name in modules:
        yield from _module_entries(importlib.import_module(name), name, seen)


def _command_entries(parser):
    positions = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog, ""
                yield from _command_entries(command)
        elif not isinstance(action, argparse._HelpAction) and action.help != argparse.SUPPRESS:
            positions += not action.option_strings
            values = ", ".join(map(str, action.choices)) if action.choices else "..." * (action.nargs != 0)
            for flag in action.option_strings or [f"argument {positions}"]:
                yield f"{parser.prog} {flag}", f" {{{values}}}" if values else ""


def c_entries(source):
    """A function's entry has the types of its parameters, whose names no program depends on."""
    for name, value in re.findall(r"#define (NG_(?!VERSION)\w+) (\d+)", source):
        yield name, f" = {value}"
    source = " ".join(re.sub(r'//.*|^#.*|extern "C" \{', "", source, flags=re.MULTILINE).split())
    for kind, name in re.findall(r"typedef ([\w *]+) (ng_\w+);", source):
        yield name, f" = {kind}"
    for members in re.findall(r"enum \{(.*?)\}", source):
        value = -1
        for name, given in re.findall(r"(NG_\w+)(?: = (-?\d+))?", members):
            value = int(given) if given else value + 1
            yield name, f" = {value}"
    for name, members in re.findall(r"struct (ng_\w+) \{(.*?)\}", source):
        yield f"struct {name}", f" {{{members.strip()}}}"
    for result, name, parameters in re.findall(r"((?:const )?\w+\*?) (ng_\w+)\((.*?)\);", source):
        kinds = (re.sub(r" \w+$", "", each.strip()) for each in parameters.split(","))
        yield name, f"({', '.join(kinds)}) -> {result}"


def current(which):
    """Each name of a list, with what follows it on its line."""
    if which == "c":
        return {name: rest for header in sorted(HEADERS.glob("*.h")) for name, rest in c_entries(header.read_text())}
    if which == "command_line":
        return dict(_command_entries(importlib.import_module("narrowgauge.cli")._parser()))
    return dict(_python_entries(MODULES[which]))


def recorded(which):
    lines = (HERE / f"{which}.txt").read_text().splitlines()
    return dict(re.fullmatch(r"(.*?)(|\(.*| = .*| \{.*)", line).groups() for line in lines)


def _parameters(signature):
    """The names that take a position, those that take a keyword, each one's default, and the stars."""
    tree = ast.parse(f"def _{signature}: pass").body[0].args
    positional = [each.arg for each in tree.posonlyargs + tree.args]
    defaults = [None] * (len(positional) - len(tree.defaults)) + tree.defaults + tree.kw_defaults
    names = positional + [each.arg for each in tree.kwonlyargs]
    return types.SimpleNamespace(
        positional=[None] * len(tree.posonlyargs) + positional[len(tree.posonlyargs) :],
        keywords=set(names[len(tree.posonlyargs) :]),
        defaults={name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)},
        stars={star for star, has in (("*", tree.vararg), ("**", tree.kwarg)) if has},
    )


def _takes_every_call(old, new):
    old, new = _parameters(old), _parameters(new)
    return (
        new.positional[: len(old.positional)] == old.positional
        and ("*" not in old.stars or new.positional == old.positional)
        and new.keywords >= old.keywords
        and new.stars >= old.stars
        and all(default in (None, new.defaults.get(name)) for name, default in old.defaults.items())
        and all(default or name in old.defaults for name, default in new.defaults.items())
    )


def is_compatible(which, old, new):
    """Parameters with defaults, a flag's choices and a struct's last members may be added."""
    if old == new:
        return True
    if which == "c":
        return old.endswith(";}") and new.startswith(old[:-1])
    if which == "command_line":
        before, after = (set(re.findall(r"[^ ,{}]+", each)) for each in (old, new))
        return bool(before) and (before <= after or after == {"..."})
    return not old or (old[0] == new[:1] == "(" and _takes_every_call(old, new))


def breaks(which, old, new):
    """A line for each name of `old` that `new` has lost, or has changed so that a program could fail."""

    def meaning(entries, name):
        """Another name of a class stands for its constructor."""
        rest = entries[name]
        return entries[rest.removeprefix(" = ")] if which in MODULES and rest.startswith(" = ") else rest

    return [
        f"{name}{old[name]} has become {name}{new[name]}" if name in new else f"{name} is gone"
        for name in old
        if name not in new or not is_compatible(which, meaning(old, name), meaning(new, name))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-breaks", action="store_true")
    allow_breaks = parser.parse_args().allow_breaks
    lists = {which: current(which) for which in LISTS}
    found = [] if allow_breaks else [line for key, new in lists.items() for line in breaks(key, recorded(key), new)]
    if found:
        sys.exit("\n".join([*found, "Nothing was recorded. Restore these, or pass --allow-breaks."]))
    for which, entries in lists.items():
        (HERE / f"{which}.txt").write_text("".join(f"{name}{rest}\n" for name, rest in entries.items()))


if __name__ == "__main__":
    main()
