"""The classes of the C++ extensions. Each makes its operator from the arguments that they take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import popart._internal.ir as _ir
import xljax
from popart._internal.ir import raw_ops
from popart._internal.ir.op_base import CLASSES
from popart._internal.ir.op_names import NAMES, OpName
from popart._internal.ir.sited_constructors import FLAT, Site
from popxl._addons import collectives, layers, losses, weights
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.settings import Settings
from xljax.ir.source import user_source
from xljax.ir.spec import as_shape
from xljax.ops.collectives.combining import CollectiveOps


class _Binding(_ir.Op):
    make: ClassVar[Callable[..., Operator]]
    """Returns the operator, given a `Site` and the arguments between `outputs` and `settings`."""

    def __init_subclass__(cls, name: str) -> None:
        """Register the class, so that ops of the operator `name` count as its instances."""
        NAMES[name] = OpName(cls.__name__.removesuffix("Op"), cls.__name__)
        CLASSES[cls.__name__] = cls

    @classmethod
    def createOpInGraph(
        cls,
        graph: _ir.Graph,
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        *args: Any,
        settings: Settings | None = None,
        **kwargs: Any,
    ) -> Op:
        """Add an op to `graph` and return it. Keywords may be in camelCase or in snake_case."""
        if settings is None and args:
            settings, args = args[-1], args[:-1]
        if not isinstance(settings, Settings):
            raise TypeError(f"A {cls.__name__} ({user_source()}) takes `settings` last.")
        target = _ir.Graph.unwrap(graph)
        names = {_folded(name): name for name in inspect.signature(cls.make).parameters}
        keywords = {names.get(_folded(name), name): value for name, value in kwargs.items()}
        operator = cls.make(Site(target.ir, settings.placement.ipu), *args, **keywords)
        with target.ir.transaction():
            op = target.add_op(operator, settings._replace(source=get_current_context().source()))
            return raw_ops.complete(op, inputs, outputs)

    create_op_in_graph = createOpInGraph


_SYNONYMS = {"groupsize": "size", "rts": "configureoutputforreplicatedtensorsharding"}


def _folded(keyword: str) -> str:
    folded = keyword.replace("_", "").lower()
    return _SYNONYMS.get(folded, folded)


def _one_of(op: CollectiveOps, *allowed: str) -> CollectiveOps:
    if op not in allowed:
        raise ProgramError(
            f"The collective ({user_source()}) takes {' or '.join(map(repr, allowed))}, not {op!r}."
        )
    return op


class ReplicatedAllReduceStridedOp(_Binding, name="replicated_all_reduce_strided"):
    @staticmethod
    def make(
        site: Site,
        op: CollectiveOps,
        stride: int,
        size: int,
        identical_inputs: bool,
        identical_grad_inputs: bool,
    ) -> Operator:
        flags = bool(identical_inputs), bool(identical_grad_inputs)
        return collectives.ReplicatedAllReduceStrided(
            site.groups(stride, size), _one_of(op, "add", "mean"), *flags, ipu=site.ipu
        )


class ReplicatedAllGatherStridedOp(_Binding, name="replicated_all_gather_strided"):
    @staticmethod
    def make(site: Site, stride: int, size: int) -> Operator:
        return collectives.ReplicatedAllGatherStrided(site.groups(stride, size), FLAT, ipu=site.ipu)


class ReplicatedReduceScatterStridedOp(_Binding, name="replicated_reduce_scatter_strided"):
    @staticmethod
    def make(
        site: Site,
        op: CollectiveOps,
        stride: int,
        size: int,
        configure_output_for_replicated_tensor_sharding: bool,
    ) -> Operator:
        sharded = bool(configure_output_for_replicated_tensor_sharding)
        return collectives.ReplicatedReduceScatterStrided(
            site.groups(stride, size), sharded, op=_one_of(op, "add", "mean"), ipu=site.ipu
        )


class ReplicatedAllReduceTPOp(_Binding, name="replicated_all_reduce_tp"):
    @staticmethod
    def make(
        site: Site,
        op: CollectiveOps,
        group: _ir.ReplicaGrouping | None,
        identical_inputs: bool,
        identical_grad_inputs: bool,
    ) -> Operator:
        flags = bool(identical_inputs), bool(identical_grad_inputs)
        return collectives.ReplicatedAllReduceTp(
            site.groups_of(group), _one_of(op, "add"), *flags, ipu=site.ipu
        )


class RotaryPosEmbedOp(_Binding, name="rotary_pos_embed"):
    @staticmethod
    def make(site: Site, rotary_dim: int) -> Operator:
        return layers.RotaryPosEmbed(*as_shape([rotary_dim]))


class RotaryPosEmbedHalvesOp(_Binding, name="rotary_pos_embed_halves"):
    @staticmethod
    def make(site: Site, rotary_dim: int) -> Operator:
        return layers.RotaryPosEmbedHalves(*as_shape([rotary_dim]))


class CrossEntropyShardedOp(_Binding, name="cross_entropy_sharded"):
    @staticmethod
    def make(
        site: Site,
        group: _ir.ReplicaGrouping | None = None,
        available_memory_proportion: float | None = None,
    ) -> Operator:
        """Return the operator. The memory proportion is a hint without effect."""
        return losses.CrossEntropySharded(site.groups_of(group), ipu=site.ipu)


class CrossEntropyAcrossIpusOp(_Binding, name="cross_entropy_across_ipus"):
    @staticmethod
    def make(site: Site, ipus: list[int]) -> Operator:
        return losses.CrossEntropyAcrossIpus(as_shape(ipus))


class GradReduceSquareAddOp(_Binding, name="grad_reduce_square_add"):
    @staticmethod
    def make(site: Site) -> Operator:
        return weights.GradReduceSquareAdd()


class LayerNormDistributedOp(_Binding, name="layer_norm_distributed"):
    @staticmethod
    def make(site: Site, epsilon: float, group: _ir.ReplicaGrouping | None) -> Operator:
        return layers.LayerNormDistributed(site.groups_of(group), float(epsilon), ipu=site.ipu)


class GroupQuantizeDecompressOp(_Binding, name="group_quantize_decompress"):
    @staticmethod
    def make(site: Site) -> Operator:
        return weights.GroupQuantizeDecompress()


@dataclass
class LinearLayoutParams:
    bs: int
    """A hint about the layout on tiles, without effect on results."""


class LinearLayoutOp(_Binding, name="linear_layout"):
    @staticmethod
    def make(site: Site, params: LinearLayoutParams) -> Operator:
        return weights.LinearLayout()


DenseSparseMatMulParams = weights.SparseMatrix


class DenseSparseMatMulOp(_Binding, name="dense_sparse_matmul"):
    @staticmethod
    def make(site: Site, params: DenseSparseMatMulParams) -> Operator:
        return weights.DenseSparseMatmul(params)


@dataclass
class Fp8ScalingBiasParams:
    """`format_span` is 18 for float8_143 or 33 for float8_152. The other fields have no effect."""

    min_fp32_exp_index: int
    quantisation_error: float
    format_span: int


_FLOAT8_BY_SPAN = {18: xljax.float8_143, 33: xljax.float8_152}


class Fp8FindBestScaleOp(_Binding, name="fp8_find_best_scale"):
    @staticmethod
    def make(site: Site, params: Fp8ScalingBiasParams) -> Operator:
        if params.format_span not in _FLOAT8_BY_SPAN:
            raise ValueError(
                f"`format_span` ({user_source()}) is 18 for float8_143 or 33 for float8_152, "
                f"not {params.format_span}."
            )
        return weights.Fp8FindBestScale(_FLOAT8_BY_SPAN[params.format_span])
