"""What a script does beside the card: it builds, loads, saves, compiles and launches ranks."""

import os
import random
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy
import torch

import memtui
from memtui.dry_run.pretend import checkpoints, script
from memtui.dry_run.pretend.doubts import Doubts
from memtui.dry_run.pretend.values import Values, is_small
from memtui.recorder import patches

_RANKS = "starts several ranks, for which the dry run has yet to be checked against a real run"


def adapt_host(doubts: Doubts, values: Values) -> None:
    _seed()
    _leave_large_weights_empty()
    _load_data_without_workers()
    checkpoints.save_hollow_tensors(values)
    patches.with_module("safetensors", lambda m: checkpoints.load_sparse_safetensors(m, values))
    patches.with_module(
        "safetensors.torch", lambda m: checkpoints.save_sparse_safetensors(m, values)
    )
    _refuse_what_is_not_modelled(doubts)
    patches.with_module(
        "transformers.generation.stopping_criteria", lambda m: _generate_to_the_end(m, doubts)
    )
    memtui.record = lambda *_, **__: nullcontext()  # type: ignore[assignment]


def _leave_large_weights_empty() -> None:
    """A model is often built on the CPU. Pages that are never filled take no memory there."""

    def is_large(tensor: Any) -> bool:
        return tensor.is_cpu and tensor.is_floating_point() and not is_small(tensor)

    def unless_a_weight(fill: Any) -> Any:
        def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            is_weight = isinstance(tensor, torch.nn.Parameter) or _is_initializing()
            return tensor if is_large(tensor) and is_weight else fill(tensor, *args, **kwargs)

        return wrapper

    def only_if_small(initialize: Any) -> Any:
        def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return initialize(tensor, *args, **kwargs) if is_small(tensor) else tensor

        return wrapper

    def casting_lazily(apply: Any) -> Any:
        def wrapper(module: Any, change: Any, *args: Any, **kwargs: Any) -> Any:
            def call(tensor: Any) -> Any:
                if type(tensor) is torch.nn.Parameter and is_large(tensor):
                    cast = change(tensor.new_empty([0] * tensor.dim()))
                    if cast.is_cpu and cast.dtype != tensor.dtype:
                        return torch.empty_like(tensor, dtype=cast.dtype)
                return change(tensor)

            is_wrapped = getattr(change, "__code__", None) is call.__code__  # by a parent module
            return apply(module, change if is_wrapped else call, *args, **kwargs)

        return wrapper

    for name in ("normal_", "uniform_"):
        patches.replace(torch.Tensor, name, unless_a_weight)
    for name in ("trunc_normal_", "orthogonal_"):  # these look at the values that they draw
        patches.replace(torch.nn.init, name, only_if_small)
    patches.replace(torch.nn.Module, "_apply", casting_lazily)


def _is_initializing() -> bool:
    code = next(script.frames()).f_code
    return code.co_filename == torch.nn.init.__file__ or any(
        w in code.co_name for w in ("init", "reset")
    )


def _load_data_without_workers() -> None:
    """Workers need a socket and `/dev/shm`, where people keep data. They hold nothing on a GPU."""
    loaders = torch.utils.data.dataloader

    class InThisProcess(loaders._SingleProcessDataLoaderIter):  # type: ignore[name-defined, misc]
        def __init__(self, loader: Any) -> None:
            asked, loader.num_workers, loader.timeout = (loader.num_workers, loader.timeout), 0, 0
            try:
                super().__init__(loader)
            finally:
                loader.num_workers, loader.timeout = asked

        def _reset(self, loader: Any, first_iter: bool = False) -> None:  # for persistent workers
            InThisProcess.__init__(self, loader)

    loaders.DataLoader._get_iterator = lambda loader: InThisProcess(loader)


def _seed() -> None:
    """So that a script that draws its batches' sizes gets the same figure each time."""
    for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
        seed(0)


def _refuse_what_is_not_modelled(doubts: Doubts) -> None:
    def refusing(what: str) -> Callable[[Any], Any]:
        return lambda _: lambda *args, **kwargs: doubts.refuse(what)

    compiles = refusing(
        "runs torch.compile, whose fused kernels hold other tensors than eager code"
    )

    def when_called(model: Any = None, **options: Any) -> Any:
        """Libraries compile functions as they are imported, and may never call them."""
        if model is None:
            return lambda later: when_called(later, **options)
        if options.get("disable") or "1" in map(
            os.environ.get, ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")
        ):
            return model
        return compiles(model)() if isinstance(model, torch.nn.Module) else compiles(model)

    patches.replace(torch, "compile", lambda _: when_called)
    patches.replace(torch.multiprocessing, "spawn", refusing(_RANKS))
    if torch.distributed.is_available():
        for owner in (
            torch.distributed,
            torch.distributed.distributed_c10d,
            torch.distributed.device_mesh,
        ):
            patches.replace(owner, "init_process_group", refusing(_RANKS))
    launches = refusing("launches a Triton kernel, which cannot run without a GPU")
    patches.with_module(
        "triton.runtime.jit", lambda m: patches.replace(m.KernelInterface, "__getitem__", launches)
    )


def _generate_to_the_end(criteria: Any, doubts: Doubts) -> None:
    """The tokens are unknown, so none is taken for the last. That gives the highest peak."""

    def never(_: Any, tokens: Any, *rest: Any, **more: Any) -> Any:
        doubts.remarks["`generate` was taken to run to its longest output."] = None
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

    for name in ("EosTokenCriteria", "StopStringCriteria"):
        getattr(criteria, name).__call__ = never
