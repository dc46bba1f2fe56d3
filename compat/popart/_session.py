"""The low-level session, which programs reach into or run an Ir with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

import xljax
from popart._data_flow import PyStepIO
from popart._internal.ir.program import Ir
from xljax.ir.building import pytrees
from xljax.ir.host.copies import HostValue
from xljax.ir.source import user_source
from xljax.ir.storage.streams import HostToDeviceStream, Stream
from xljax.runtime import variable_data

S = TypeVar("S", bound=Stream)


class PyWeightsIO:
    """New values for variables, for `writeWeights`. `weights` maps tensor ids to arrays."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = dict(weights)


class InferenceSession:
    """PopART's interface to a Session. Make one with `fromIr`, or take `session._pb_session`."""

    def __init__(self, session: xljax.Session) -> None:
        self._session = session
        self._anchors: list[str] | None = None

    @classmethod
    def fromIr(cls, ir: Ir, deviceInfo: xljax.device.Device, name: str = "") -> InferenceSession:
        """Compile the low-level `ir` for the device `deviceInfo`. `name` is without effect."""
        program = Ir.unwrap(ir)
        anchors = program.options.hints.get("anchors")
        _by_stream("anchors", dict.fromkeys(anchors or ()), program.get_all_d2h_streams())
        self = cls(xljax.Session(program, deviceInfo))
        self._anchors = anchors
        return self

    def prepareDevice(self) -> None:
        """Attach the device, which has to be done before `run`."""
        self._session.device.attach()

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """Return a new array for each anchor, by id. Without a DataFlow, each output is one."""
        arrays = {s.tensor_id: array for s, array in self._session.create_host_outputs().items()}
        return arrays if self._anchors is None else {name: arrays[name] for name in self._anchors}

    def run(self, stepio: PyStepIO, debugName: str = "") -> None:
        """Run the program once on the arrays of `stepio`. `debugName` is without effect.

        Raises:
            RunError: If `prepareDevice` has not been called.
            ProgramError: If an id in `stepio` is not that of a stream.
        """
        session = self._session
        if not isinstance(stepio, PyStepIO):
            raise TypeError(f"Expected a PyStepIO ({user_source()}), but got {stepio!r}.")
        if not session.is_attached:
            raise xljax.errors.RunError(f"Call `prepareDevice` before `run` ({user_source()}).")
        declared = [s for s in session.ir._streams.values() if isinstance(s, HostToDeviceStream)]
        given, loaded = _by_stream("inputs", stepio.inputs, declared), session.expected_inputs()
        full_shape = session._engine._io.full_shape
        inputs = {s: _shaped(data, full_shape(s.shape)) for s, data in given.items() if s in loaded}
        outputs = session.create_host_outputs()  # for the streams that the caller does not want
        wanted = _by_stream("outputs", stepio.outputs, outputs)
        session.run_with_outputs(inputs, outputs | wanted)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Give variables new values on the host. `weightsFromHost` then takes them to the device.

        An array in `weightsIo` may have any shape that has as many elements as its variable.
        """
        ir = self._session.ir
        variables = {variable.id: variable for variable in ir.main_graph.variables}
        if unknown := sorted(weightsIo.weights.keys() - variables.keys()):
            raise xljax.errors.ProgramError(f"There are no variables with the ids {unknown}.")
        given = {variables[name]: data for name, data in weightsIo.weights.items()}
        values = {
            variable: variable_data.checked_value(variable, _shaped(data, variable.shape_on_host))
            for variable, data in given.items()
        }
        with ir._host_copies.lock:
            for variable, value in values.items():
                ir._host_copies.write(variable, HostValue(value))

    def weightsFromHost(self) -> None:
        """Copy the host's values of the variables to the device."""
        self._session.weights_from_host()

    def weightsToHost(self) -> None:
        """Copy the device's values of the variables to the host."""
        self._session.weights_to_host()

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """If `isLoaded` is false, free the program's state on the device. Otherwise do nothing."""
        if not isLoaded:
            self._session._engine.unload()


def _by_stream(what: str, values: Mapping[str, Any], streams: Iterable[S]) -> dict[S, Any]:
    """Return `values` with streams as keys, in place of the streams' ids."""
    by_id = {stream.tensor_id: stream for stream in streams}
    if unknown := [name for name in values if name not in by_id]:
        raise xljax.errors.ProgramError(
            f"The {what} ({user_source()}) can be the streams {sorted(by_id)}, but not {unknown}."
        )
    return {by_id[name]: value for name, value in values.items()}


def _shaped(data: Any, shape: tuple[int, ...]) -> Any:
    """Reshape an array to `shape` if the sizes match, as PopART checks only the size."""
    fits = pytrees.is_array(data) and math.prod(data.shape) == math.prod(shape)
    return data.reshape(shape) if fits else data


def install() -> None:
    attributes = {
        "_pb_session": property(InferenceSession),
        "_full_input_shape": lambda session, shape: session._engine._io.full_shape(tuple(shape)),
    }
    for name, value in attributes.items():
        setattr(xljax.Session, name, value)
