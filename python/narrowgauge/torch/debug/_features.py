"""The classes that stand for the features in nvdlfw-inspect's registry. _config.py reads their options."""

from typing import Any

from narrowgauge.torch.debug import _config


class Feature:
    """It has no hooks: the layers apply it inside their passes."""

    def __init_subclass__(cls, **options: Any) -> None:
        if cls.__bases__ != (Feature,):
            raise NotImplementedError(
                f"{cls.__name__}: narrowgauge's layers apply the debug features themselves, and would never call a "
                "subclass of one. To see or change their tensors in Python, use a CustomRecipe."
            )
        super().__init_subclass__(**options)


CLASSES: dict[str, type] = {
    name: type(name, (Feature,), {"__doc__": read.__doc__}) for name, read in _config.FEATURES.items()
}
