"""A folder full of files that are no profiles, as a training run leaves behind."""

import json
import pickle
import random
from pathlib import Path


def messy_folder(folder: Path, count: int = 10_000) -> Path:
    """Write `count` files of a few kB: JSON, text, logs, pictures, tables, pickles and raw bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for number in range(count):
        losses = [round(chance.random(), 6) for _ in range(100)]
        steps = list(enumerate(losses))
        suffix = (".json", ".txt", ".log", ".jpg", ".csv", ".pkl", "")[number % 7]
        if suffix == ".json":
            data = json.dumps({"run": number, "losses": losses}, indent=1).encode()
        elif suffix in (".txt", ".log"):
            data = "".join(f"[INFO] step {step}: loss {loss}\n" for step, loss in steps).encode()
        elif suffix == ".csv":
            data = ("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in steps)).encode()
        elif suffix == ".pkl":
            data = pickle.dumps({"run": number, "losses": losses})
        else:
            data = (b"\xff\xd8\xff\xe0" if suffix else b"\0\1") + chance.randbytes(4000)
        (folder / f"file{number}{suffix}").write_bytes(data)
    return folder
