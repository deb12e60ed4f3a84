"""Small graphs, each with inputs, on which the driver must agree with ONNX Runtime."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx

from tests.support import models

EXTREMES = np.array(
    [
        np.nan,
        np.inf,
        -np.inf,
        0,
        1,
        -1,
        0.5,
        -2.5,
        1.5,
        1e-30,
        1e-5,
        20,
        -20,
        87,
        100,
        -100,
        1e30,
        -3e38,
        3e38,
    ],
    np.float32,
)
FINITE = EXTREMES[np.isfinite(EXTREMES)]
_COMPARISONS = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]
_NAMES = {"float32": "float"}


class Sample(NamedTuple):
    nodes: str
    inputs: dict
    weights: dict
    opset: int

    def __str__(self):
        values = self.inputs | self.weights
        return f"{self.nodes} @{self.opset} " + " ".join(f"{v.dtype}{list(v.shape)}" for v in values.values())

    def model(self, fixed):
        """Unless `fixed` or of integers, `x` has a first axis of any size, which takes other kernels."""

        def declared(name, value):
            sizes = [*map(str, value.shape)]
            if sizes and name == "x" and not fixed and value.dtype.kind != "i":
                sizes[0] = "n"
            kind = _NAMES.get(value.dtype.name, value.dtype.name)
            return f"{kind}[{', '.join(sizes)}] {name}" if sizes else f"{kind} {name}"

        inputs = ", ".join(itertools.starmap(declared, self.inputs.items()))
        model = models.parse(f"g ({inputs}) => (float y) {{ {self.nodes} }}", self.opset, **self.weights)
        model.graph.output[0].ClearField("type")
        return onnx.shape_inference.infer_shapes(model, data_prop=True)


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


def sample(nodes, x, z=None, opset=21, **weights):
    """`x` and `z` are inputs, and the rest constants."""
    inputs = {name: np.asarray(value) for name, value in (("x", x), ("z", z)) if value is not None}
    return Sample(nodes, inputs, {name: np.asarray(value) for name, value in weights.items()}, opset)


def elementwise():
    unary = (
        "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Neg Reciprocal Relu Round"
    )
    variants = ['Gelu<approximate = "tanh">', "Elu<alpha = 2.0>", "LeakyRelu<alpha = 1.5>"]
    for op in [*unary.split(), "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh", *variants]:
        for x in (np.append(floats(37) * 5, FINITE), EXTREMES):
            yield sample(f"y = {op}(x)", x)
    for op in ["Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", *_COMPARISONS]:
        yield sample(f"y = {op}(x, z)", floats(2, 1, 5), floats(3, 1))
        yield sample(f"y = {op}(x, z)", EXTREMES[:, None], EXTREMES)
        for constant in (0, 1, 3, -np.inf):
            yield sample(f"y = {op}(x, w)", EXTREMES, w=np.float32(constant))
    for exponent, x in itertools.product((-2, -1, 1, 2, 3, 4), (floats(5, 7), EXTREMES)):
        yield sample("y = Pow(x, w)", x, w=np.float32(exponent))
    for x in (floats(5, 7), EXTREMES):
        yield sample("y = Clip(x, a, b)", x, a=np.float32(0), b=np.float32(6))
        yield sample("y = Clip(x, z)", x, np.float32(-0.5))
        yield sample("y = Clip<min = -1.0, max = 0.5>(x)", x, opset=10)
    whole = np.arange(1, 200, dtype=np.float32)
    for divisor, step in ((7, "Ceil(a)"), (41, "Floor(a)"), (41, "Cast<to = 7>(a)"), (41, "Less(a, z)")):
        x = whole * divisor
        yield sample(f"a = Div(x, w) y = {step}", x, whole, w=np.float32(divisor))
        yield sample(f"b = Div(x, z) a = Add(b, z) y = {step}", x, np.full_like(x, divisor))
    for op in ("And", "Or", "Xor"):
        yield sample(f"a = Not(x) y = {op}(a, z)", floats(4, 1) > 0, floats(5) > 0)
    yield sample("y = Where(x, z, w)", floats(7, 1) > 0, EXTREMES, w=np.float32("-inf"))


def integers():
    for dtype in (np.int32, np.int64):
        small, large = (
            np.array([-7, 7, 0, 4095], dtype),
            np.array([2**24 + 1, -(2**31), 2**31 - 1, 65536], dtype),
        )
        for op in ["Add", "Sub", "Mul", *_COMPARISONS]:
            yield sample(f"y = {op}(x, z)", small, small[::-1])
            yield sample(f"y = {op}(x, z)", large, large - np.sign(large))
        for x, divisor in itertools.product(
            (small, large, np.array([2**24 - 1, 49, -49, 48], dtype)), (2, 7, 49)
        ):
            yield sample("y = Div(x, w)", x, w=dtype(divisor))
        for x in (small, large):
            yield sample("y = Where(z, x, w)", x, [True, True, False, True], w=dtype(-1))
            yield sample("a = Concat<axis = 0>(x, x) b = Expand(a, w) y = Transpose(b)", x, w=[2, 8])
            yield sample("y = Gather(x, z)", x, np.array([[0, -2], [2, 1]], dtype))
        for start, end in ((0, 5), (-3, 2), (2**24 - 2, 2**24 + 3), (4, 4), (5, 2)):
            yield sample("y = Range(x, z, w)", dtype(start), dtype(end), w=dtype(1))
    yield sample("y = ConstantOfShape<value = int64[1] {16777217}>(x)", [2, 3])
    yield sample("y = ConstantOfShape(w)", floats(1), w=[2, 3])


def casts():
    sources = [
        np.array([-2.7, -0.5, 0, 0.5, 1.5, 2.7, 256], np.float32),
        np.array([3e9, 1], np.float32),
        np.array([True, False]),
        np.array([0, 255], np.uint8),
        np.array([-128, 127], np.int8),
        *(np.array([0, -3, 256, 2**24 + 1, -(2**31)], dtype) for dtype in (np.int32, np.int64)),
    ]
    for x, to in itertools.product(sources, (1, 6, 7)):
        yield sample(f"y = Cast<to = {to}>(x)", x)
        yield sample(f"a = Cast<to = {to}>(x) y = Cast<to = 1>(a)", x)
    yield sample("a = Cast<to = 7>(x) b = Cast<to = 1>(a) c = Add(b, x) y = Mul(c, b)", sources[0])
    yield sample("a = Mul(x, x) b = Cast<to = 7>(a) c = Cast<to = 1>(b) y = Add(c, x)", sources[0])
    weight = (floats(64, 64) * 20).astype(np.int8)
    yield sample("a = Cast<to = 1>(w) b = Mul(a, s) y = MatMul(x, b)", floats(5, 64), w=weight, s=floats(1))


def movement():
    for x in (floats(3, 4, 5), floats(3, 4, 5) > 0, (floats(3, 4, 5) * 40).astype(np.int8)):
        yield sample("y = Transpose<perm = [2, 0, 1]>(x)", x)
        yield sample("a = Unsqueeze(x, w) y = Squeeze(a, s)", x, w=[-1, 0], s=[0])
        yield sample("a = Unsqueeze<axes = [4, 1]>(x) y = Squeeze<axes = [-1]>(a)", x, opset=11)
        yield sample("a, b = Split<axis = -1>(x, w) y = Concat<axis = 2>(b, a, b)", x, w=[2, 3])
        yield sample("a, y = Split<axis = 1, num_outputs = 2>(x)", x)
        yield sample("y = Gather<axis = -1>(x, z)", x, [[-5, 4], [0, 0]])
        yield sample("y = Expand(x, w)", x, w=[2, 1, 1, 5])
        yield sample("y = Identity(x)", x)
    x = floats(3, 4, 5)
    for axis in (-1, 0, 1, 3):
        yield sample(f"y = Flatten<axis = {axis}>(x)", x)
    for shape, zero in (([0, -1], 0), ([-1, 0, 1], 0), ([6, 10], 1)):
        yield sample(f"y = Reshape<allowzero = {zero}>(x, w)", x, w=shape)
    for start, end in ((0, 9), (-2, -1), (-9, 2)):
        yield sample(f"y = Shape<start = {start}, end = {end}>(x)", x)
    bounds = (-(2**63), -6, -2, 0, 3, 2**63 - 1)
    for start, end, step in itertools.product(bounds, bounds[:2] + bounds[4:], (2, -1)):
        if step > 0 or end < 2**63 - 1:  # ONNX Runtime alone reads that end as the start of the axis.
            yield sample("y = Slice(x, s, e, a, p)", x, s=[start], e=[end], a=[-1], p=[step])
    yield sample("y = Slice(x, s, z)", x, [2**63 - 1, -1], s=[1, 0])
    yield sample("y = Slice<starts = [1], ends = [9223372036854775807], axes = [1]>(x)", x, opset=9)
    for pads in ([0, 1, 2, 1, 0, 3], [0, -1, 2, 0, 0, -2]):
        yield sample("y = Pad(x, w, v)", x, w=pads, v=np.float32(1.5))
        yield sample("y = Pad(x, z)", x, pads)
    yield sample("y = Pad<pads = [0, 1, 2, 1, 0, 3], value = 2.0>(x)", x, opset=10)


def _spoilt(x):
    """As it is, and then with each value that is not finite in one place, and in all."""
    yield x
    for value in (np.nan, -np.inf, np.inf):
        spoilt = x.copy()
        spoilt.flat[x.size // 3] = value
        yield spoilt
    yield np.full_like(x, -np.inf)


def reductions():
    for op in ("ReduceMean", "ReduceSum", "ReduceL2"):
        for axes, keep in itertools.product(([-1], [0, 2], [1]), (0, 1)):
            yield sample(f"y = {op}<keepdims = {keep}>(x, w)", floats(3, 1, 37), w=axes)
        yield sample(f"y = {op}<axes = [1]>(x)", floats(3, 4, 5), opset=11)
        yield from (sample(f"y = {op}(x)", x) for x in _spoilt(floats(3, 37)))
    for x in _spoilt(floats(2, 3, 37) * 30):
        yield sample("y = Softmax<axis = 1>(x)", x)
        yield sample("y = Softmax<axis = 2>(x)", x, opset=11)
    for x in (*_spoilt(floats(2, 3, 37)), floats(2, 3, 37) + 100):
        yield sample("y = LayerNormalization(x, w, b)", x, w=floats(37), b=floats(37))
        yield sample("y = InstanceNormalization<epsilon = 0.01>(x, w, w)", x, w=floats(3))
        yield sample("y = BatchNormalization(x, w, w, w, v)", x, w=floats(3), v=floats(3) ** 2)
        yield sample("y = GlobalAveragePool(x)", x)


def products():
    for left, right in (((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 40), (4, 40, 6))):
        yield sample("y = MatMul(x, z)", floats(*left), floats(*right))
        yield sample("y = MatMul(x, w)", floats(*left), w=floats(*right))
    for flip, bias in ((0, ()), (0, (6,)), (0, (1, 6)), (1, ()), (1, (6,)), (1, (6, 1))):
        text = f"y = Gemm<transA = {flip}, transB = {1 - flip}, alpha = 0.5, beta = 2.0>(x, w, b)"
        yield sample(text, floats(6, 6), w=floats(6, 6), b=floats(*bias))
    attention = (
        "a = MatMul(x, w) b = Add(a, z) c = Softmax(b) d = Transpose<perm = [0, 1, 3, 2]>(w) y = MatMul(c, d)"
    )
    for lowest in (-3.4028235e38, -np.inf):
        mask = np.where(floats(2, 1, 1, 16) > 0, 0, lowest).astype(np.float32)
        mask[0] = lowest
        yield sample(attention, floats(2, 3, 16, 8), mask, w=floats(2, 3, 8, 16))


def windows():
    for rank in (1, 2, 3):
        x, two = floats(2, 4, *[9, 8, 7][:rank]), [2] * rank
        shared = ["", f", strides = {two}", f", pads = {[1] * rank + [2] * rank}, strides = {two}"]
        for more in [*shared, f", dilations = {two}", ", group = 2"]:
            kernel = f"kernel_shape = {[3] * rank}{more}"
            weight = floats(4, 2 if "group" in more else 4, *[3] * rank)
            for op in ("Conv", "ConvTranspose"):
                yield sample(f"y = {op}<{kernel}>(x, w, b)", x, w=weight, b=floats(4))
        for way in ("SAME_UPPER", "SAME_LOWER", "VALID"):
            yield sample(f'y = Conv<auto_pad = "{way}", strides = {two}>(x, z)', x, floats(3, 4, *two))
        for more, op in itertools.product(
            shared, ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ")
        ):
            yield sample(f"y = {op}kernel_shape = {[3] * rank}{more}>(x)", x)
    for x in _spoilt(floats(1, 2, 6, 6)):
        yield sample("y = MaxPool<kernel_shape = [2, 2]>(x)", x)
        yield sample("a = Conv(x, w) y = Relu(a)", x, w=floats(3, 2, 3, 3))
    for value in (0, 2):
        for op in (
            "MaxPool<kernel_shape = [3, 3]>(a)",
            "AveragePool<kernel_shape = [3, 3]>(a)",
            "Conv(a, w)",
        ):
            constants = {"p": [0, 0, 1, 1, 0, 0, 1, 1], "v": np.float32(value), "w": floats(3, 2, 3, 3)}
            yield sample(f"a = Pad(x, p, v) y = {op}", floats(1, 2, 6, 6) - 5, **constants)
    ways = ['"asymmetric", nearest_mode = "floor"', '"half_pixel", mode = "linear"']
    for way, scales in itertools.product([*ways, '"pytorch_half_pixel", mode = "linear"'], ([2, 2], [1, 4])):
        constants = {"r": np.empty(0, np.float32), "s": np.array([1, 1, *scales], np.float32)}
        for opset, x in ((11, floats(2, 3, 5, 4)), (19, floats(1, 2, 1, 3))):
            text = f"y = Resize<coordinate_transformation_mode = {way}>(x, r, s)"
            yield sample(text, x, opset=opset, **constants)


FAMILIES = [elementwise, integers, casts, movement, reductions, products, windows]
