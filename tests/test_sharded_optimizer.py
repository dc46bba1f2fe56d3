import numpy as np

import sharded_optimizer as example
import xljax
from helpers import floats, need_torch, torch
from xljax import ops
from xljax.ops import var_updates

XS = floats(20, example.REPLICAS, example.BATCH, example.FEATURES)
YS = floats(20, example.REPLICAS, example.BATCH, example.TARGETS, seed=1)
BATCHES = [(np.concatenate(x), np.concatenate(y)) for x, y in zip(XS, YS)]
SHAPE = example.FEATURES, example.TARGETS


def test_sharded_adam_gives_the_weights_of_adam_on_one_replica():
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        w, m, v = (xljax.variable(np.zeros(SHAPE)) for _ in range(3))
        streams = [xljax.h2d_stream(array.shape, xljax.float32) for array in BATCHES[0]]
        x, y = map(ops.host_load, streams)
        dw = x.T @ (x @ w - y) * (2 / y.nelms)
        var_updates.accumulate_moving_average_(m, dw, example.BETA1)
        var_updates.accumulate_moving_average_square_(v, dw, example.BETA2)
        update = var_updates.adam_updater(
            m, v, time_step=xljax.variable(0.0), beta1=example.BETA1, beta2=example.BETA2
        )
        var_updates.copy_var_update_(w, w - example.LEARNING_RATE * update)
    with xljax.Session(ir) as session:
        for batch in BATCHES:
            session.run(dict(zip(streams, batch)))
    np.testing.assert_allclose(example.train(XS, YS), session.get_tensor_data(w), atol=1e-5)


def test_sharded_adam_gives_pytorchs_weights():
    need_torch()
    w = torch.zeros(SHAPE, requires_grad=True)
    adam = torch.optim.Adam([w], example.LEARNING_RATE, (example.BETA1, example.BETA2), 1e-7)
    for x, y in BATCHES:
        adam.zero_grad()
        torch.nn.functional.mse_loss(torch.tensor(x) @ w, torch.tensor(y)).backward()
        adam.step()
    np.testing.assert_allclose(example.train(XS, YS), w.detach(), atol=1e-5)


def test_the_example_finds_the_true_weights(capsys):
    example.main()
    assert float(capsys.readouterr().out.split()[-1]) < 0.01
