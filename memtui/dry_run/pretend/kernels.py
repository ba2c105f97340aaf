"""The card's kernels. Each allocates what CUDA's would, and computes only if all is small and known."""

import os
import re
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from memtui.dry_run.pretend import cuda_kernels, script, source
from memtui.dry_run.pretend.doubts import BRANCHES, Doubts
from memtui.dry_run.pretend.guess import STAND_IN
from memtui.dry_run.pretend.memory import CardMemory
from memtui.dry_run.pretend.values import (
    CARD,
    CPU,
    Values,
    as_meta,
    is_small,
    mapped,
    on_the_cpu,
    tensors_in,
)
from memtui.model.caching_allocator import MIB

Lend = Callable[[str, str, bool], None]
"""Gives the card an operator's kernel for another backend. An opaque one shows nothing inside it."""

_SPARE_BACKEND = "PrivateUse3"
"""It has PyTorch's composite kernels, as every backend does, and ours are put there to be lent."""
_IN_THE_LIBRARY = ("aten::empty.memory_format", "aten::empty_strided")
_ONLY_CHANGE_METADATA = frozenset(
    "as_strided view _reshape_alias unfold view_as_real view_as_complex set_ is_set_to resize_".split()
)
_COMPOSITE_ON_CUDA_TOO = ("clone", "add")
"""Their other kernels for the CPU are for sparse or nested tensors."""
_NOT_WORTH_OPENING = re.compile(
    r"_foreach\w+|t|transpose|expand|slice|select|permute|unsqueeze|squeeze"
)
"""The operators inside these tell nothing, and would take the profiler's memory."""
_NEVER_COMPUTED = re.compile(r"conv|attention|cudnn|_fused|_norm|_mm$")
_OVERWRITE = ("fill_", "zero_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_")
_ON_ONE_DEVICE = ("index_select", "gather", "scatter", "nll_loss", "cat")
_RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MOST_REMEMBERED = 20_000


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


class Kernels:
    def __init__(self, memory: Callable[[], CardMemory], values: Values, doubts: Doubts) -> None:
        self.memory, self.values, self.doubts = memory, values, doubts
        self.workspaces: dict[tuple[str, object, int], Any] = {}
        """By library, thread and stream."""
        self.results: dict[Any, Any] = {}
        """The meta kernels' results, by an operator and its arguments. Those kernels are slow."""
        self._library = torch.library.Library("aten", "IMPL")

    def register(self, lend: Lend) -> None:
        has = torch._C._dispatch_has_kernel_for_dispatch_key
        own = self._own_kernels()
        for full in torch._C._dispatch_get_all_op_names():
            if not full.startswith("aten::") or full in _IN_THE_LIBRARY:
                continue
            overload = full.removeprefix("aten::")
            name = overload.partition(".")[0]
            is_structured = has(full, "CompositeExplicitAutogradNonFunctional")
            is_explicit = has(full, "CompositeExplicitAutograd")
            is_composite = is_structured or is_explicit or has(full, "CompositeImplicitAutograd")
            is_native = (
                has(full, "CPU") and not is_structured and name not in _COMPOSITE_ON_CUDA_TOO
            )
            if overload not in own and name in _ONLY_CHANGE_METADATA and has(full, "CPU"):
                lend(full, "CPU", False)
            elif (
                overload in own or overload in cuda_kernels.RESULTS or is_native or not is_composite
            ):
                self._library.impl(
                    overload, own.get(overload) or _Kernel(self, overload), _SPARE_BACKEND
                )
                lend(full, _SPARE_BACKEND, True)
            elif (
                is_structured
                or has(full, "CUDA")
                or (is_explicit and _NOT_WORTH_OPENING.fullmatch(name))
            ):
                lend(full, _SPARE_BACKEND, True)
        # These come before autograd, so that it records the operators that they choose.
        chosen = {
            f"{name}.{form}": self._recurrent
            for name in _RECURRENT_LAYERS
            for form in ("input", "data")
        }
        chosen["scaled_dot_product_attention"] = self._attention
        for name, kernel in chosen.items():
            for key in ("AutogradCUDA", "CUDA"):
                self._library.impl(name, kernel, key)

    def _own_kernels(self) -> dict[str, Callable[..., Any]]:
        return {
            "copy_": self._copy,
            "_local_scalar_dense": self._scalar,
            "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
            "set_": lambda tensor: tensor.set_(torch.empty(0, dtype=tensor.dtype, device=CARD)),
            "isnan": partial(self._of_health, torch.isnan, False),
            "isinf": partial(self._of_health, torch.isinf, False),
            "isfinite": partial(self._of_health, torch.isfinite, True),
            "any.all_out": partial(self._of_a_mask, torch.any, False),
            "all.all_out": partial(self._of_a_mask, torch.all, True),
            "_is_all_true": partial(self._of_a_check, torch.all, True),
            "_is_any_true": partial(self._of_a_check, torch.any, False),
            "_amp_foreach_non_finite_check_and_unscale_": lambda gradients, *_: self.values.forget(
                gradients
            ),
            "record_stream": lambda *_: self.doubts.refuse(
                "calls record_stream, whose late frees are not modelled"
            ),
        }

    def _attention(self, *args: Any, **kwargs: Any) -> Any:
        return cuda_kernels.attention(self.memory().card, *args, **kwargs)

    def _recurrent(self, *_: Any) -> None:
        self.doubts.refuse(
            "runs a recurrent layer, for which cuDNN keeps memory by rules of its own"
        )

    def _copy(self, target: Any, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, torch.Tensor):
            return target.fill_(source)
        if self.values.are_known(source) and is_small(target):
            on_the_cpu(target).copy_(on_the_cpu(source))
            self.values.learn(target)
        elif target.is_cuda:
            self.values.forget(target)
        else:
            if is_small(target):
                target.fill_(STAND_IN)
            if not self.values.forget_on_host(target):
                self.doubts.lost()
        return target

    def _scalar(self, tensor: Any) -> Any:
        if self.values.are_known(tensor):
            return on_the_cpu(tensor).item()
        if (caller := script.caller()) is None or not source.is_formatting(caller):
            self.doubts.steered(BRANCHES if tensor.dtype == torch.bool else "takes a number from")
        return on_the_cpu(tensor).item() if tensor.dtype == torch.bool else STAND_IN

    def _of_health(self, test: Callable[[Any], Any], is_true: bool, tensor: Any) -> Any:
        """The run is taken to make no NaN and no infinity."""
        if self.values.are_known(tensor):
            return self.values.on_the_card(test(on_the_cpu(tensor)))
        mask = torch.full(tensor.shape, is_true, device=CARD)
        if (block := self.values.block_of(mask)) is not None:
            block.is_all = is_true
        return mask

    def _of_a_check(self, reduce: Callable[[Any], Any], passed: bool, mask: Any) -> Any:
        """PyTorch has these only to check arguments, as `torch.distributions` does."""
        is_known = self.values.are_known(mask)
        return torch.full((), bool(reduce(on_the_cpu(mask))) if is_known else passed, device=CARD)

    def _of_a_mask(
        self, reduce: Callable[[Any], Any], stand_in: bool, mask: Any, *, out: Any
    ) -> Any:
        """The stand-ins let an assumed `assert (...).all()` or `if (...).any(): raise` pass."""
        block, result = self.values.block_of(mask), on_the_cpu(out.resize_(()))
        if block is not None and block.is_all is not None:
            result.fill_(block.is_all)
        elif self.values.are_known(mask):
            result.copy_(reduce(on_the_cpu(mask)))
        else:
            result.fill_(stand_in)
            self.values.forget(out)
        return out

    def use_blas(self, has_bias: bool) -> None:
        """cuBLAS keeps a workspace for each thread and stream. Backward has a thread of its own."""
        memory, thread = self.memory(), threading.get_ident()
        stream = memory.streams.get(thread, 0)
        user = "backward" if torch._C._current_graph_task_id() >= 0 else thread
        for library in ("cuBLAS", "cuBLASLt")[: 1 + has_bias]:
            if (library, user, stream) not in self.workspaces:
                size = _blas_bytes(memory.card.blas_workspace_bytes) if library == "cuBLAS" else MIB
                self.workspaces[library, user, stream] = _bytes_on_the_card(size)

    def convolves(self) -> None:
        if torch.backends.cudnn.benchmark:
            self.doubts.refuse(
                "convolves under cudnn.benchmark, which tries workspaces as large as the free"
                " memory. Turn that off, for a lower bound"
            )
        self.doubts.convolution = self.doubts.convolution or script.place()


def _blas_bytes(default_bytes: int) -> int:
    parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return sum(1024 * int(kib) * int(count) for kib, count in parts) if parts else default_bytes


def _bytes_on_the_card(size_bytes: int) -> Any:
    return torch.empty(size_bytes, dtype=torch.uint8, device=CARD)


class _Schema:
    """What an operator's declaration says. Few of the thousands are ever called, so it is read late."""

    def __init__(self, overload: str) -> None:
        self.name, _, form = overload.partition(".")
        self.operator = getattr(getattr(torch.ops.aten, self.name), form or "default")
        self.on_meta = cuda_kernels.RESULTS.get(overload, self.operator)
        arguments, returns = self.operator._schema.arguments, self.operator._schema.returns
        self.names = [each.name for each in arguments]
        self.written = [
            each.name for each in arguments if each.alias_info and each.alias_info.is_write
        ]
        self.outs = [each.name for each in arguments if each.is_out]
        self.overwritten = self.written if self.name in _OVERWRITE else self.outs
        self.result_count = len(returns)
        self.makes_results = any(each.alias_info is None for each in returns)
        self.is_product = self.name in cuda_kernels.PRODUCTS
        self.may_compute = not (self.is_product or _NEVER_COMPUTED.search(self.name))
        self.needs_one_device = not self.may_compute or self.name.startswith(_ON_ONE_DEVICE)
        self.is_shaped_by_values = (
            torch.Tag.dynamic_output_shape in self.operator.tags and self.name != "index"
        )
        self.temporaries = cuda_kernels.TEMPORARIES.get(self.name)
        self.unknown_bytes = cuda_kernels.unknown_bytes_for_an_element(self.name)


class _Kernel:
    def __init__(self, kernels: Kernels, overload: str) -> None:
        self._kernels, self._values, self._overload = kernels, kernels.values, overload

    @cached_property
    def _schema(self) -> _Schema:
        return _Schema(self._overload)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schema, values = self._schema, self._values
        given = dict(zip(schema.names, args), **kwargs)
        written = [given.get(name) for name in schema.written]
        outs = list(tensors_in([given[name] for name in schema.outs]))
        read = tensors_in([each for name, each in given.items() if name not in schema.overwritten])
        self._kernels.memory().has_run_backward |= torch._C._current_graph_task_id() >= 0
        if schema.needs_one_device and any(t.is_cpu and t.dim() for t in tensors_in(args)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices,"
                f" cuda:0 and cpu! (in aten::{schema.name})"
            )
        is_real = schema.may_compute and all(map(values.are_known, read))

        results = None
        if schema.is_shaped_by_values and given.get("output_size") is None:
            results = self._by_values(args, kwargs, is_real)
        elif schema.makes_results or not all(each.numel() for each in outs):
            results = self._on_meta(args, kwargs, is_real)
        for out, result in zip(outs, tensors_in(results)):
            out.resize_(result.shape)

        is_real = is_real and all(map(is_small, tensors_in([written, results])))
        if is_real and (computed := self._computed(args, kwargs)):
            (results,) = computed
            for each in tensors_in([given[name] for name in schema.overwritten]):
                values.learn(each)
        else:
            values.forget(written)
        results = mapped(values.on_the_card, results) if schema.makes_results else None
        self._use_more_memory(args)
        if schema.makes_results or not schema.result_count:
            return results
        return written[0] if schema.result_count == 1 else tuple(written)

    def _computed(self, args: Any, kwargs: Any) -> list[Any]:
        """A list of the real result, or an empty one if the CPU has no kernel for these types."""
        try:
            return [self._schema.operator(*mapped(on_the_cpu, args), **mapped(on_the_cpu, kwargs))]
        except RuntimeError:
            return []

    def _on_meta(self, args: Any, kwargs: Any, is_real: bool) -> Any:
        remembered = self._kernels.results
        key = self._overload, _signature(args), _signature(list(kwargs.items()))
        if key not in remembered:
            if len(remembered) > _MOST_REMEMBERED:
                remembered.clear()
            try:
                remembered[key] = self._schema.on_meta(
                    *mapped(as_meta, args), **mapped(as_meta, kwargs)
                )
            except NotImplementedError:
                if not is_real:
                    self._kernels.doubts.refuse(
                        f"runs aten::{self._schema.name}, which has no meta kernel to give"
                        " its results' sizes"
                    )
                return self._on_the_cpu(args, kwargs)
        return remembered[key]

    def _on_the_cpu(self, args: Any, kwargs: Any) -> Any:
        outs = {
            name: torch.empty(0, dtype=kwargs[name].dtype, device=CPU) for name in self._schema.outs
        }
        return self._schema.operator(*mapped(on_the_cpu, args), **mapped(on_the_cpu, kwargs) | outs)

    def _by_values(self, args: Any, kwargs: Any, is_real: bool) -> Any:
        """If the values are assumed not to matter, a mask is taken to keep everything."""
        if is_real:
            return self._on_the_cpu(args, kwargs)
        name, first = self._schema.name, as_meta(args[0])
        self._kernels.doubts.steered(f"takes a shape, by {name}, from", sizes_a_tensor=True)
        if name == "nonzero":
            return first.new_empty((first.dim(), first.numel()), dtype=torch.long).t()
        if name == "masked_select":
            return first.new_empty(torch.broadcast_shapes(first.shape, args[1].shape).numel())
        return mapped(as_meta, self._on_the_cpu(args, kwargs))

    def _use_more_memory(self, args: Any) -> None:
        schema, kernels = self._schema, self._kernels
        sizes = schema.temporaries(kernels.memory().card, *args) if schema.temporaries else ()
        held = list(map(_bytes_on_the_card, sizes))
        if schema.is_product:
            kernels.use_blas(has_bias=schema.name == "addmm" and args[0].dim() == 1)
        elif schema.name == "convolution":
            kernels.convolves()
        elif schema.unknown_bytes:
            largest = max((each.numel() for each in tensors_in(args)), default=0)
            kernels.memory().may_need(schema.unknown_bytes * largest)
        del held
