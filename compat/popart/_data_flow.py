"""What older programs use to describe a run's inputs and outputs, by the ids of their streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from xljax.errors import ProgramError
from xljax.ir.source import user_source


class AnchorReturnType:
    """Which of an output's values a run returns. `artString` must be `"All"`, in any case."""

    def __init__(self, artString: str) -> None:
        if str(artString).lower() != "all":
            raise ProgramError(
                f'The only AnchorReturnType ({user_source()}) is "All", not {artString!r}. '
                "Pick or sum the rows of the array instead."
            )


class DataFlow:
    """How much data a run transfers, and which outputs it returns.

    Args:
        batchesPerStep: The number of host transfers in a run.
        anchorTensors: The ids of the output streams to return, as a list, or as a dict that maps
            each to an `AnchorReturnType`.

    Raises:
        TypeError: If `anchorTensors` is a single string, or a dict with other values.
    """

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
    ) -> None:
        kinds = anchorTensors.values() if isinstance(anchorTensors, Mapping) else ()
        if isinstance(anchorTensors, str) or not all(
            isinstance(k, AnchorReturnType) for k in kinds
        ):
            raise TypeError(
                f"`anchorTensors` ({user_source()}) must map ids to an AnchorReturnType, "
                f"but is {anchorTensors!r}."
            )
        self._batches, self._anchors = batchesPerStep, list(anchorTensors)

    def batchesPerStep(self) -> int:
        """Return the number of host transfers in a run."""
        return self._batches

    def anchors(self) -> list[str]:
        """Return the ids of the output streams that a run returns."""
        return list(self._anchors)


class PyStepIO:
    """The arrays that a run reads (`inputs`) and fills (`outputs`), by the ids of their streams.

    They are not copied, so each run sees any changes to them.
    """

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
