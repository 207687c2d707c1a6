"""Errors for the peers' names that are not offered. Clients probe for names, so each error has Python's own type."""

import dis
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NoReturn

from narrowgauge.compat import _FOLDER


def _message(name: str) -> str:
    package = name.partition(".")[0]
    return f"narrowgauge serves {package} here, and does not offer {name}. docs/migrating.md lists what it leaves out."


def _awaits_import(module: str, name: str) -> bool:
    folders, submodule = getattr(sys.modules.get(module), "__dict__", {}).get("__path__", ()), f"{module}.{name}"
    return submodule not in sys.modules and PathFinder.find_spec(submodule, folders) is not None


def missing(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a served module: `__getattr__ = missing(__name__)`."""
    if _Submodules not in sys.meta_path:
        sys.meta_path.append(_Submodules)

    def refuse(name: str) -> NoReturn:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "__getattr__" and caller.f_back:  # A module that has lazy names too.
            caller = caller.f_back
        # `from module import name` would replace an AttributeError with a message of Python's own.
        if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
            raise ImportError(_message(f"{module}.{name}"), name=module)
        if _awaits_import(module, name):
            raise AttributeError(f"narrowgauge offers {module}.{name} as a submodule. Import it first.")
        raise AttributeError(_message(f"{module}.{name}"))

    return refuse


class _Submodules:
    """The last finder that an import asks."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> None:
        is_ours = any(folder.startswith(str(_FOLDER)) for folder in path or ())
        only_asks = sys._getframe(2).f_code.co_name != "_find_and_load_unlocked"  # As importlib.util.find_spec does.
        if is_ours and not only_asks:
            raise ModuleNotFoundError(_message(name), name=name)
