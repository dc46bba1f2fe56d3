"""What older programs use to describe a run's inputs and outputs, by the ids of their streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from xljax.errors import ProgramError
from xljax.ir.source import user_source


class AnchorReturnType:
    """Which of an output's values a run returns. A stream returns all that are stored to it."""

    def __init__(self, artString: str) -> None:
        if str(artString).lower() != "all":
            raise ProgramError(
                f'The only AnchorReturnType ({user_source()}) is "All", not {artString!r}. '
                "Pick or sum the rows of the array instead."
            )


class DataFlow:
    """The number of host transfers, and the anchors: the ids of the streams that a run returns."""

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
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)


class PyStepIO:
    """The arrays that a run reads and fills. They are not copied, so each run sees changes."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)
