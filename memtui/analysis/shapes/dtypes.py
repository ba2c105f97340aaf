"""The sizes of PyTorch's element types, and which type mixed operands give."""

from collections.abc import Iterable

ITEM_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_BYTES |= {"uint16": 2, "uint32": 4, "uint64": 8}
ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
ITEM_BYTES |= {"complex32": 4, "complex64": 8, "complex128": 16}
ITEM_BYTES |= {f"float8_{kind}": 1 for kind in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz")}

BY_NUMBER = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32"}
"""A `dtype` argument is recorded as its number in `c10::ScalarType`."""
BY_NUMBER |= {7: "float64", 8: "complex32", 9: "complex64", 10: "complex128", 11: "bool"}
BY_NUMBER |= {15: "bfloat16", 23: "float8_e5m2", 24: "float8_e4m3fn", 25: "float8_e5m2fnuz"}
BY_NUMBER |= {26: "float8_e4m3fnuz", 27: "uint16", 28: "uint32", 29: "uint64"}

_FAMILIES = (("bool",), ("int", "uint"), ("float", "bfloat"), ("complex",))


def family(dtype: str) -> int:
    """A later family wins over an earlier one, however narrow its type."""
    return next(at for at, names in enumerate(_FAMILIES) if dtype.startswith(names))


def is_whole(dtype: str) -> bool:
    return family(dtype) < family("float32")


def promoted(dtypes: Iterable[str]) -> str:
    """The type that holds all of these, of which there is at least one."""
    given = set(dtypes)
    widest = max(sorted(given), key=lambda dtype: (family(dtype), ITEM_BYTES[dtype]))
    return (
        "float32"
        if widest in ("float16", "bfloat16") and {"float16", "bfloat16"} <= given
        else widest
    )
