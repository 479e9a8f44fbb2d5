"""An ONNX model whose need a budget can lower, and its inputs."""

from tests.support.small_models import model_of, weight

MIB = 2**20
SHAPES = ["--input-shape", "x:1,2048,32", "--input-shape", "mask:1,1,2048"]


def attention():
    return model_of(
        """g (float[batch, length, 32] x, float[masks, 1, width] mask)
            => (float[rows, length, 32] y) {
            q = MatMul(x, w)
            k = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            mixed = MatMul(weights, x)
            y = Add(mixed, x)
        }""",
        w=weight(32, 32) / 32,
    )


def feeds(batch, length, mask_batch=None):
    return {"x": weight(batch, length, 32), "mask": weight(mask_batch or batch, 1, length)}
