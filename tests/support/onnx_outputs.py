"""Comparing a result's outputs with its original's."""

from tests.support.random_onnx.builder import run_all, session


def exactly(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def check_outputs(case, model, expected):
    plain = session(model)
    for key, outputs in expected.items():
        assert exactly(plain.run(None, case.feeds[key])) == exactly(outputs), key
    # ONNX Runtime's own rewrites have faults; we answer only where they spare the original.
    by_default = run_all(case.model, case.feeds, default=True)
    spared = [key for key in expected if exactly(by_default.get(key, [])) == exactly(expected[key])]
    default = spared and session(model, default=True)
    for key in spared:
        assert exactly(default.run(None, case.feeds[key])) == exactly(expected[key]), key
