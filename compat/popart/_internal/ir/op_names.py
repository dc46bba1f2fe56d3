"""PopART's type and class for each of xljax's operators."""

from __future__ import annotations

from typing import NamedTuple

from xljax.ir.operator import Operator
from xljax.transforms.gradients.operators import Grad


class OpName(NamedTuple):
    type: str
    """What `opType()` returns."""
    path: str
    """The path of the class, relative to `popart._internal.ir.op`."""


# Operators whose type is their name in CamelCase (with `Inplace` for a trailing `_`), and whose
# class is their type plus `Op`, by the submodule that holds the class.
_REGULAR = {
    "": """
        abs accumulate accumulator_scale adam_updater adam_var_update add average_pool call cast
        ceil clip concat concat_ conv conv_transpose copy_var_update cos detach detach_ div dropout
        equal exp exp_ floor fmod gather gelu gelu_ greater histogram identity identity_
        increment_mod increment_mod_ init io_tile_copy ipu_copy lamb_square log max_pool mul pow
        print_tensor random_normal random_uniform relu relu_ reshape reshape_ roi_align scaled_add
        scatter scatter_reduce shaped_dropout sign sin slice slice_ softmax softmax_grad_direct
        split sqrt subsample swish swish_ tanh transpose transpose_ where
    """,
    "collectives.": """
        all_reduce replicated_all_gather replicated_all_reduce replicated_all_reduce_
        replicated_reduce_scatter
    """,
    "dynamic.": "dynamic_slice dynamic_update dynamic_update_",
    "exchange.": """
        host_load host_store multi_exchange remote_code_load remote_load remote_load_ remote_store
    """,
}

# For each other operator, its type, followed by its class if that is not the type plus `Op`.
_IRREGULAR = {
    "add_": "AddLhsInplace",
    "add_n": "Sum",
    "all_reduce_grad": "AllReduceGrad collectives.AllReduceGradOp",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "batch_norm_inference": "BatchNormalization BatchNormOp",
    "conditional": "If",
    "conv_pow2scaled": "Conv",
    "conv_transpose_pow2scaled": "ConvTranspose",
    "create_random_seed": "ModifyRandomSeed",
    "cumsum": "CumSum",
    "cycles": "Loop",
    "geluerf": "GeluErf",
    "geluerf_": "GeluErfInplace",
    "group_norm": "GroupNormalization GroupNormOp",
    "interpolate": "Resize",
    "isinf": "IsInf IsInf",
    "isnan": "IsNaN IsNaN",
    "l1": "ReduceL1",
    "l2": "ReduceL2",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logsum": "ReduceLogSum",
    "logsumexp": "ReduceLogSumExp",
    "matmul": "MatMul",
    "matmul_pow2scaled": "MatMul",
    "max": "ReduceMax",
    "maximum": "Max",
    "mean": "ReduceMean",
    "median": "ReduceMedian",
    "min": "ReduceMin",
    "loss_with_softmax_grad_direct": "NlllWithSoftmaxGradDirect",
    "minimum": "Min",
    "mul_": "MulLhsInplace",
    "negate": "Neg NegateOp",
    "nll_loss": "Nll",
    "nll_loss_with_softmax_grad": "NlllWithSoftmaxGradDirect",
    "onehot": "OneHot OnehotOp",
    "pass": "Call",
    "pow2scale_cast_from_fp8": "CastThenPow2Scale",
    "pow2scale_cast_to_fp8": "Pow2ScaleThenCast",
    "prod": "ReduceProd",
    "repeat": "Loop",
    "replica_sharded_slice": "ReplicatedReduceScatter collectives.ReplicatedReduceScatterOp",
    "replicated_slice": "ReplicatedReduceScatter collectives.ReplicatedReduceScatterOp",
    "scaled_add_": "ScaledAddLhsInplace",
    "sparse_accumulate": "PopartSparseAccumulate SparseAccumulateOp",
    "sub": "Sub SubtractOp",
    "sum": "ReduceSum",
    "sumsquare": "ReduceSumSquare",
    "tied_gather": "PopartTiedGather TiedGatherOp",
    "topk": "TopK",
}

# The operators with one gradient op for each operand, and how those are told apart.
_OPERAND_SUFFIXES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "fmod", "pow"), ("Arg0", "Arg1")),
    "matmul": ("Lhs", "Rhs"),
    "conv": ("Data", "Weights"),
}


def _regular(name: str, module: str = "") -> OpName:
    kind = name.title().replace("_", "") + "Inplace" * name.endswith("_")
    return OpName(kind, f"{module}{kind}Op")


def _irregular(kind: str, path: str | None = None) -> OpName:
    return OpName(kind, path or f"{kind}Op")


def _gradient(forward: OpName, suffix: str) -> OpName:
    return OpName(f"{forward.type}{suffix}Grad", f"{forward.path.removesuffix('Op')}{suffix}GradOp")


NAMES = {
    **{name: _regular(name, module) for module in _REGULAR for name in _REGULAR[module].split()},
    **{name: _irregular(*text.split()) for name, text in _IRREGULAR.items()},
}
GRADIENT_NAMES = [
    _gradient(forward, suffix)
    for name, forward in NAMES.items()
    for suffix in ("", *_OPERAND_SUFFIXES.get(name, ()))
]


def name_of(operator: Operator) -> OpName:
    """Return an operator's names. One that PopART lacks gets regular ones."""
    if isinstance(operator, Grad):
        suffixes = _OPERAND_SUFFIXES.get(operator.forward.name)
        suffix = suffixes[operator.wrt[0]] if suffixes and operator.is_per_operand else ""
        return _gradient(name_of(operator.forward), suffix)
    # The updates of variables exist only in place, and PopART does not mark them as such.
    name = operator.name
    return NAMES.get(name) or NAMES.get(name.rstrip("_")) or _regular(name)
