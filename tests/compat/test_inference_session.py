"""Running an Ir with PopART's session."""

import jax.numpy as jnp
import numpy as np
import pytest

import popart
import popxl
from popxl import ops

ALL = popart.AnchorReturnType("All")


def running_total(transfers=1, replicas=1, anchors=("total",)):
    """Return a session that adds each `x` to a variable, and stores both."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        x, _ = (popxl.h2d_stream((2,), popxl.float32, name) for name in ("x", "unused"))
        total, echo = (popxl.d2h_stream((2,), popxl.float32, name) for name in ("total", "echo"))
        w = popxl.variable([10.0, 20.0], name="w")
        for _ in range(transfers):
            w += (loaded := ops.host_load(x))
            ops.host_store(total, w)
            ops.host_store(echo, loaded)
    flow = popart.DataFlow(batchesPerStep=transfers, anchorTensors=dict.fromkeys(anchors, ALL))
    ir._pb_ir.setDataFlow(flow)
    ir._pb_ir.updateVertices()
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": replicas})
    return popart.InferenceSession.fromIr(ir=ir._pb_ir, deviceInfo=device)


@pytest.mark.parametrize(("transfers", "replicas", "shape"), [(1, 1, (2,)), (3, 2, (3, 2, 2))])
def test_runs_fill_the_anchors_and_keep_the_variables(transfers, replicas, shape):
    session = running_total(transfers, replicas)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    assert {name: array.shape for name, array in anchors.items()} == {"total": shape}
    assert anchors["total"] is not session.initAnchorArrays()["total"]

    x = np.arange(transfers * replicas * 2, dtype=np.float32).reshape(transfers, replicas, 2)
    stepio = popart.PyStepIO({"x": x, "unused": x}, anchors)
    session.weightsFromHost()
    session.run(stepio)
    first = x.cumsum(0) + np.float32([10, 20])
    np.testing.assert_array_equal(anchors["total"], first.reshape(shape))
    x *= 2
    session.run(stepio)
    np.testing.assert_array_equal(anchors["total"], (first[-1] + x.cumsum(0)).reshape(shape))

    session.writeWeights(popart.PyWeightsIO({"w": jnp.zeros((1, 2))}))  # only the size must fit
    session.weightsFromHost()
    session.run(popart.PyStepIO({"x": jnp.ravel(x)}, anchors))
    np.testing.assert_array_equal(anchors["total"], x.cumsum(0).reshape(shape))


def test_what_cannot_be_run_is_refused():
    with pytest.raises(popart.popart_exception, match=r"anchors .* but not \['w'\]"):
        running_total(anchors=["w"])
    with pytest.raises(popart.popart_exception, match="not 'Final'"):
        popart.AnchorReturnType("Final")
    with pytest.raises(TypeError, match="must map ids"):
        popart.DataFlow(1, {"total": "Sum"})

    session, x = running_total(), np.ones(2, np.float32)
    with pytest.raises(popart.popart_runtime_error, match="prepareDevice"):
        session.run(popart.PyStepIO({"x": x}, {}))
    session.prepareDevice()
    with pytest.raises(popart.popart_exception, match=r"inputs .* but not \['y'\]"):
        session.run(popart.PyStepIO({"x": x, "y": x}, {}))
    with pytest.raises(popart.popart_exception, match=r"outputs .* but not \['x'\]"):
        session.run(popart.PyStepIO({"x": x}, {"x": x}))
    with pytest.raises(ValueError, match="Shape mismatch"):
        session.run(popart.PyStepIO({"x": x[:1]}, {}))
