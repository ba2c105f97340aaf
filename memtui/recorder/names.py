"""The names of modules, and of their parameters, buffers, gradients and optimizer state."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import ref

import torch

from .storages import Storage, gradient_of, is_a, storage_of


class Named(NamedTuple):
    storage: Storage
    role: str
    name: str


class Models:
    """The models and optimizers that were alive when it was made. It keeps none of them alive."""

    def __init__(self) -> None:
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        found = [each for each in gc.get_objects() if is_a(each, kinds)]
        modules = [each for each in found if "_modules" in vars(each)]
        children = {id(child) for each in modules for child in each._modules.values()}
        roots = [each for each in modules if id(each) not in children]
        self._optimizers = [ref(each) for each in found if "param_groups" in vars(each)]
        self._roots = [(ref(root), prefix) for root, prefix in zip(roots, _prefixes(roots))]

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def _modules(self) -> Iterator[tuple[str, Any]]:
        for weak, prefix in self._roots:
            if (root := weak()) is not None:
                yield from torch.nn.Module.named_modules(root, prefix=prefix)

    def module_names(self) -> dict[int, str]:
        """By `id`. A lone model has no name but its class."""
        names: dict[int, str] = {}
        for name, module in self._modules():
            names.setdefault(id(module), _plain(name) or type(module).__name__)
        return names

    def tensors(self) -> Iterator[Named]:
        """Tensors that share a storage go by the first."""
        seen = set()
        for role, name, tensor in self._tensors():
            storage = storage_of(tensor) if is_a(tensor, torch.Tensor) else None
            if storage is not None and storage[:2] not in seen:
                seen.add(storage[:2])
                yield Named(storage, role, name)

    def _tensors(self) -> Iterator[tuple[str, str, Any]]:
        parameters: dict[int, tuple[str, Any]] = {}
        for path, module in self._modules():
            for name, tensor in module._parameters.items():
                parameters.setdefault(id(tensor), (_plain(f"{path}.{name}"), tensor))
            for name, tensor in module._buffers.items():
                yield "buffer", _plain(f"{path}.{name}"), tensor
        optimizers: list[Any] = [each for weak in self._optimizers if (each := weak()) is not None]
        for optimizer in optimizers:
            for tensor in (each for group in optimizer.param_groups for each in group["params"]):
                parameters.setdefault(id(tensor), (f"parameter {len(parameters)}", tensor))
        for name, tensor in parameters.values():
            yield "parameter", name, tensor
            if is_a(tensor, torch.Tensor):
                yield "gradient", f"{name}.grad", gradient_of(tensor)
        for optimizer in optimizers:
            for tensor, state in list(optimizer.state.items()):
                if id(tensor) in parameters and isinstance(state, dict):
                    for key, value in state.items():
                        yield "optimizer_state", f"{parameters[id(tensor)][0]}.{key}", value


def _plain(name: str) -> str:
    """Without the level that the compiler's wrapper adds."""
    return ".".join(part for part in name.split(".") if part not in ("", "_orig_mod"))


def _prefixes(roots: list[Any]) -> list[str]:
    """Names are those of `named_parameters`. Only where several models have weights, a class leads."""
    is_model = [next(torch.nn.Module.parameters(root), None) is not None for root in roots]
    kinds, taken = Counter(type(root).__name__ for root in roots), Counter[str]()
    prefixes = []
    for root, has_weights in zip(roots, is_model):
        kind = type(root).__name__
        prefix = kind if kinds[kind] == 1 else f"{kind}_{taken[kind]}"
        taken[kind] += 1
        prefixes.append("" if has_weights and sum(is_model) == 1 else prefix)
    return prefixes
