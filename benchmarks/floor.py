"""The floor: orjson on 256 kB pieces of a Kineto trace, on one core, with the results thrown away."""

import gc
import sys

import orjson

gc.disable()
with open(sys.argv[1], "rb") as file:
    text = file.read(1 << 18)
    text = text[text.index(b"\n  {\n", text.index(b"traceEvents")) :]
    while more := file.read(1 << 18):
        text += more
        cut = text.rfind(b",\n  {\n")
        orjson.loads(b"[" + text[:cut] + b"]")
        text = text[cut + 1 :]
