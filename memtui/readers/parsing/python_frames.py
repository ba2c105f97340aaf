"""Tells the user's code from libraries and frameworks."""

import re
import sys

from memtui.model.frames import Frame, Kind, Origin, Phase
from memtui.model.text import basename

_FRAMEWORKS = frozenset(
    "torch functorch triton torch_npu jax jaxlib tensorflow keras paddle mindspore megengine"
    " jittor numpy typing_extensions IPython ipykernel tornado traitlets _pytest pluggy".split()
)
# A trace cuts paths down to below `sys.path`, so only its name shows that a package is installed.
_LIBRARIES = frozenset(
    "accelerate apex bitsandbytes datasets deepspeed diffusers einops fairscale flash_attn hydra"
    " lightning lightning_fabric megatron peft pytorch_lightning ray sglang timm torchaudio"
    " torchmetrics torchrec torchvision tqdm transformer_engine transformers trl vllm wandb"
    " xformers PIL pandas scipy sklearn".split()
)
_STANDARD = sys.stdlib_module_names - {"code", "parser", "profile", "trace", "token"}
_INSTALLED = re.compile(r".*(?:^|/)(?:site|dist)-packages/([^/.]+)")
_INTERNAL = re.compile(
    r"/lib(?:64)?/python\d[\d.]*t?/|/Lib/|torchinductor_|^<(?:frozen |eval_with_key)"
)


def origin_of(file: str) -> Origin:
    file = file.replace("\\", "/")
    if installed := _INSTALLED.match(file):
        return Origin.FRAMEWORK if installed[1] in _FRAMEWORKS else Origin.LIBRARY
    package = file.partition("/")[0].removesuffix(".py")
    if package in _FRAMEWORKS or package in _STANDARD or _INTERNAL.search(file):
        return Origin.FRAMEWORK
    return Origin.LIBRARY if package in _LIBRARIES or file == "<string>" else Origin.USER


def python_frame(file: str, line: int | str, function: str) -> Frame:
    path = f"{file}:{line}" if basename(file) else ""
    return Frame(function, Kind.PYTHON, path, "", origin_of(file))


def scoped_operator(name: str, type_name: str, separator: str) -> list[Frame]:
    """The stack of an operator with a name like `backbone.layer1.Conv` or `net/conv/Conv2D-op3`."""
    scopes = re.split("[(<]", name, maxsplit=1)[0].split(separator)[:-1]
    modules = [Frame(scope, Kind.MODULE, phase=_phase_of_scope(scope)) for scope in scopes if scope]
    return [*modules, Frame(name, Kind.OPERATOR, type=type_name)]


def _phase_of_scope(scope: str) -> Phase:
    """The scopes that MindSpore and TensorFlow themselves put around these phases."""
    if scope in ("Gradients", "gradient_tape", "gradients"):
        return Phase.BACKWARD
    return Phase.OPTIMIZER if scope.startswith("optimizer-") else Phase.NONE
