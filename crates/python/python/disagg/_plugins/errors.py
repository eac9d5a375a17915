"""A plug-in's own refusal."""


class UnsupportedError(ValueError):
    """The engine is set up in a way that the plug-in cannot carry."""

    def __init__(self, what: str) -> None:
        super().__init__(f"disagg does not support {what}")


def refuse(conditions: dict[str, object]) -> None:
    """Raises for the first condition that holds."""
    for what, holds in conditions.items():
        if holds:
            raise UnsupportedError(what)
