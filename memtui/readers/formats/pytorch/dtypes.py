"""PyTorch's element types, which a trace spells as the compiler that built it does."""

import re
from functools import lru_cache

_DECORATION = re.compile(r"\b(?:struct |class |c10::|std::)")
_NAMED = {
    "float": "float32",
    "double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "complex<Half>": "complex32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}
_INTEGER_WORDS = frozenset(["signed", "unsigned", "char", "short", "int", "long", "__int64"])
_INTEGER_BITS = {"char": 8, "short": 16, "long": 64, "__int64": 64}
_NARROW_INTEGER = re.compile(r"dummy_(u?int)1_7_t<(\d)[uU]?>")
_SAME_IN_PYTHON = re.compile(r"Float[468]_\w+|qu?int\w+|bits\w+")
_UNNUMBERED_BYTES = {"bool": 1, "byte": 1, "char": 1, "short": 2, "half": 2}
_UNNUMBERED_BYTES |= {"complexhalf": 4, "complexfloat": 8, "complexdouble": 16}


def dtype(cpp_name: object) -> str:
    """An argument's type under the name that Python users know."""
    return _python_name(str(cpp_name))


@lru_cache(maxsize=256)
def _python_name(cpp_name: str) -> str:
    name = _DECORATION.sub("", cpp_name)
    words = name.split()
    if words and _INTEGER_WORDS.issuperset(words):  # `short unsigned int`, or `unsigned short`
        bits = next((_INTEGER_BITS[word] for word in words if word in _INTEGER_BITS), 32)
        return f"uint{bits}" if "unsigned" in words else f"int{bits}"
    if found := _NARROW_INTEGER.fullmatch(name):
        return found[1] + found[2]
    return name.lower() if _SAME_IN_PYTHON.fullmatch(name) else _NAMED.get(name, cpp_name)


def element_bytes(type_name: object) -> int | None:
    """For a type as an operator spells it, or as a collective does: `Float`, `BFloat16`, `Long`."""
    name = dtype(dtype(type_name).lower())
    if found := re.match(r"[a-z]+(\d{1,3})(?!\d)", name):
        return max(1, int(found[1]) // 8)  # narrower values are packed into bytes
    return _UNNUMBERED_BYTES.get(name)
