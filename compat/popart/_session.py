"""The low-level session, as far as PopXL programs reach into it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import xljax
from xljax.runtime import host_copies


class PyWeightsIO:
    """Values for variables, by tensor id."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = dict(weights)


class InferenceSession:
    """A Session's `_pb_session`. The Session does not keep it, so the two form no cycle."""

    def __init__(self, session: xljax.Session) -> None:
        self._session = session

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Set host copies, and leave the device alone. Only an array's size must fit."""
        ir = self._session.ir
        variables = {variable.id: variable for variable in ir.main_graph.variables}
        if unknown := sorted(weightsIo.weights.keys() - variables.keys()):
            raise xljax.errors.ProgramError(f"There are no variables with the ids {unknown}.")
        given = {variables[name]: data for name, data in weightsIo.weights.items()}
        values = {v: host_copies.checked_value(v, _shaped(v, data)) for v, data in given.items()}
        for variable, value in values.items():
            host_copies.write(variable, value)
        ir._host_version += 1

    def weightsFromHost(self) -> None:
        self._session.weights_from_host()

    def weightsToHost(self) -> None:
        self._session.weights_to_host()

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """If false, free the state on the device. Loading happens when it is needed."""
        if not isLoaded:
            self._session._engine.unload()


def _shaped(variable: xljax.Variable, data: Any) -> Any:
    shape = variable.shape_on_host
    fits = isinstance(data, np.ndarray) and data.size == math.prod(shape)
    return data.reshape(shape) if fits else data


def install() -> None:
    attributes = {
        "_pb_session": property(InferenceSession),
        "_full_input_shape": lambda session, shape: session._engine._io.full_shape(tuple(shape)),
    }
    for name, value in attributes.items():
        setattr(xljax.Session, name, value)
