"""Open Data Hub's GPU setting: a ceiling, `autodetect` or `hidden`."""

from dataclasses import dataclass
from enum import Enum, auto

# More than any machine has, and few enough to list.
MOST_GPUS = 1024
# What "autodetect" offers when there may be nodes that we cannot see.
LARGEST_USUAL_NODE = 8


class Mode(Enum):
    UNSET = auto()
    AUTODETECT = auto()
    HIDDEN = auto()
    CEILING = auto()
    MEANINGLESS = auto()


@dataclass(frozen=True, slots=True)
class GpuSetting:
    mode: Mode
    ceiling: int = 0
    text: str = ""

    @classmethod
    def parse(cls, value: object) -> "GpuSetting":
        text = "" if value is None else str(value).strip()
        words = {"": Mode.UNSET, "autodetect": Mode.AUTODETECT, "hidden": Mode.HIDDEN}
        if mode := words.get(text.lower()):
            return cls(mode, text=text)
        count = parse_count(value)
        return cls(Mode.MEANINGLESS if count is None else Mode.CEILING, count or 0, text)


def parse_count(value: object) -> int | None:
    """A whole number of GPUs from a number or its digits, or None."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    digits = text.isascii() and text.isdecimal() and len(text) < 10
    return int(text) if digits and int(text) <= MOST_GPUS else None
