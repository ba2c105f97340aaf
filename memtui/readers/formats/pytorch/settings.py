"""An operator's `Concrete Inputs`: the values of its scalar arguments, from PyTorch 2.1 on."""

import re
from functools import lru_cache

from memtui.model.calls import Setting

# Views are left out: they are the most frequent operators, and they allocate nothing.
_DECIDES_SHAPE = re.compile(
    r"aten::(?:empty|empty_strided|resize_|reshape|flatten|cat|stack|index_select"
    r"|sum|mean|a?max|a?min|argmax|argmin|any|all|var|std|var_mean|logsumexp|linalg_vector_norm)"
)
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_FLAGS = {"False": 0, "True": 1}


def decides_shape(name: str) -> bool:
    """Whether this operator's input shapes leave the shape of its output open."""
    return bool(_DECIDES_SHAPE.fullmatch(name))


def settings(concrete: object) -> tuple[Setting, ...]:
    if not isinstance(concrete, list):
        return ()
    return tuple(_setting(text) if isinstance(text, str) else None for text in concrete)


@lru_cache(maxsize=1 << 12)
def _setting(text: str) -> Setting:
    if not (text.startswith("[") and text.endswith("]")):
        return _number(text)
    words = text[1:-1].replace(",", " ").split()
    numbers = tuple(number for word in words if (number := _number(word)) is not None)
    return numbers if len(numbers) == len(words) else None


def _number(word: str) -> int | None:
    return int(word) if _WHOLE_NUMBER.fullmatch(word) else _FLAGS.get(word)
