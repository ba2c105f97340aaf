"""What PyTorch's names mean: operators, labels and Python frames."""

import re

from memtui.model.frames import Frame, Kind, Origin, Phase, Role
from memtui.readers.formats.pytorch.functions import built_in_frame, python_frame

_STEP = re.compile(r"(?:ProfilerStep#|[Ss]tep[ _#]?)(\d{1,15})")
_PYTHON = re.compile(r"(.*?)\((-?\d+)\): (.*)", re.DOTALL)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_BUILT_IN = re.compile(r"<built-in (?:function|method) (\w+).*>")
_BACKWARD = re.compile(r"^autograd::engine::|^torch::autograd::|Backward\d*$")
_BACKWARD_WRAPPER = "autograd::engine::evaluate_function: "
_COMPILED_GRAPH = re.compile(r"## Call Compiled(?:FxGraph|Graph) (\w{0,6})\w* ##")
_PLUMBING = re.compile(r"aten::(?:new_)?(?:empty|resize_)")
_COLLECTIVE = re.compile(r"(?:nccl|gloo):(?:broadcast|reduce|all_reduce|all_gather|reduce_scatter)")
_LABEL_AS_OPERATOR = re.compile(
    r"ProfilerStep#.*|Optimizer\..*|enumerate\(DataLoader\)#.*\.__next__|enumerate\(DataPipe\)#.*"
    r"|(?:Distributed)?DataParallel\.forward"
)
# Versions 1.9 to 2.0.1 left backslashes bare, so `C:\temp\new.py` parses with a tab and a newline.
_LOST_BACKSLASHES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f"})


def step_number(label: str) -> int | None:
    found = _STEP.fullmatch(label)
    return int(found[1]) if found else None


def label_phase(label: str) -> Phase:
    return Phase.OPTIMIZER if label.startswith("Optimizer.step#") else Phase.NONE


def _role(name: str) -> Role:
    """Of a label or an operator. Which of the two a name is depends on the version."""
    if name.startswith(_BACKWARD_WRAPPER):
        return Role.WRAPPER
    if name.startswith(("enumerate(DataLoader)#", "enumerate(DataPipe)#")):
        return Role.LOAD
    if name.startswith("Optimizer.zero_grad#"):
        return Role.CLEAR
    if name.endswith("(dynamo_timed)"):
        return Role.COMPILE
    return Role.DESCENT if name == "Optimizer.step#SGD.step" else Role.NONE


def _brief(name: str) -> str:
    """A wrapper keeps a mark, since the node that it runs has a row of its own."""
    if name.startswith(_BACKWARD_WRAPPER):
        return f"{name.removeprefix(_BACKWARD_WRAPPER).removeprefix('torch::autograd::')} (engine)"
    found = _COMPILED_GRAPH.fullmatch(name)
    return f"compiled graph {found[1]}" if found else ""


def _label_frame(name: str, kind: Kind) -> Frame:
    return Frame(name, kind, phase=label_phase(name), role=_role(name), brief=_brief(name))


def annotation_frame(name: str) -> Frame:
    kind = Kind.SCOPE if _COLLECTIVE.fullmatch(name) else Kind.ANNOTATION
    return _label_frame(name, kind)


def operator_frame(name: str) -> Frame:
    """Until 2022, PyTorch's own labels were written as operators."""
    if _LABEL_AS_OPERATOR.fullmatch(name):
        return _label_frame(name, Kind.SCOPE)
    return Frame(
        name,
        Kind.OPERATOR,
        type=_family(name),
        origin=Origin.FRAMEWORK if _PLUMBING.match(name) else Origin.LIBRARY,
        phase=Phase.BACKWARD if _BACKWARD.search(name) else Phase.NONE,
        role=_role(name),
        brief=_brief(name),
    )


def _family(name: str) -> str:
    """One type for `aten::add`, `aten::add_` and `AddBackward0`."""
    bare = name.rpartition(": ")[2].rpartition("::")[2]
    bare = re.sub(r"(?:_backward|Backward).*", "", bare).strip("_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", bare).lower() or name


def stack_frame(name: str) -> Frame:
    """A frame named `path(line): function`, `nn.Module: Class_N` or `<built-in ...>`."""
    if name.startswith("nn.Module: "):
        instance = name.removeprefix("nn.Module: ")
        type_name = re.sub(r"_\d+$", "", instance)
        return Frame(instance, Kind.MODULE, type=type_name, phase=Phase.FORWARD)
    if found := _PYTHON.fullmatch(name):
        return python_frame(found[1].translate(_LOST_BACKSLASHES), found[2], found[3])
    if found := _BUILT_IN.fullmatch(name):
        return built_in_frame(found[1])
    role = Role.COLLECT if name == "Python GC" else Role.NONE
    return Frame(_ADDRESS.sub("", name), Kind.NATIVE, origin=Origin.FRAMEWORK, role=role)
