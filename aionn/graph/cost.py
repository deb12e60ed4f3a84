"""Tell whether the shapes of a model's inputs alone decide the time and the memory of a run."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from aionn.graph.opsets import plain_domain
from aionn.types.tensors import TensorSpec

_SHAPES_DECIDE = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift
BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Concat Constant Conv ConvInteger
ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu
Equal Erf Exp EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish Hardmax Identity
InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
LpNormalization LpPool MatMul MatMulInteger Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg
Not Or PRelu Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization Reciprocal Relu Round
ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign
SpaceToDepth Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Transpose Trilu Where Xor
"""
_SECOND_INPUT_DECIDES = """
Expand OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
ReduceSum ReduceSumSquare Reshape Split Squeeze TopK Unsqueeze Upsample
"""
_CLASSICAL = """
ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer LabelEncoder LinearClassifier LinearRegressor
Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier
TreeEnsembleRegressor ZipMap
"""
# The ops whose cost is bounded, each with the inputs whose values set a size.
_SIZING_INPUTS: dict[tuple[str, str], tuple[int, ...]] = {
    **{("", op): () for op in _SHAPES_DECIDE.split()},
    **{("", op): (1,) for op in _SECOND_INPUT_DECIDES.split()},
    **{("ai.onnx.ml", op): () for op in _CLASSICAL.split()},
    **{("", op): (4,) for op in ("GRU", "LSTM", "RNN")},
    **{("com.microsoft", op): () for op in ("MatMulIntegerToFloat", "MatMulNBits")},
    ("", "ConstantOfShape"): (0,),
    ("", "Pad"): (1, 3),
    ("", "Range"): (0, 1, 2),
    ("", "Resize"): (1, 2, 3),
    ("", "Slice"): (1, 2, 3, 4),
    ("", "Tile"): (1, 2),
}
# Shape inference follows sizes through these.
_SIZE_ARITHMETIC = """
Add Cast Concat Constant ConstantOfShape Div Equal Flatten Gather Identity Mul Neg ReduceProd Reshape Slice
Squeeze Sub Transpose Unsqueeze Where
"""
_FOLLOWED = frozenset(_SIZE_ARITHMETIC.split())
# Their kernels may take far more memory than their outputs do.
_WITH_SCRATCH = frozenset({"ConvInteger", "Einsum", "GRU", "LSTM", "QLinearConv", "RNN"})
_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})


def has_fixed_cost(model: ModelProto, inputs: Mapping[str, TensorSpec]) -> bool:
    if any(spec.kind != "tensor" or spec.dtype == object for spec in inputs.values()):
        return False
    if any(tensor.data_type == TensorProto.STRING for tensor in model.graph.initializer):
        return False
    # Listing what is free of input values, not what depends on them, is safe for unsorted nodes too.
    settled = {"", *(tensor.name for tensor in model.graph.initializer)} - inputs.keys()
    for node in model.graph.node:
        op, reads = node.op_type, node.input[:]
        sizing = _SIZING_INPUTS.get((plain_domain(node.domain), op))
        if sizing is None or (op == "Cast" and _casts_to_string(node)):
            return False
        if op in ("Shape", "Size") or settled.issuperset(reads):
            settled.update(node.output)
        elif sizing and any(reads[index] not in settled for index in sizing if index < len(reads)):
            return False
    return True


def has_predictable_memory(model: ModelProto, inputs: Mapping[str, TensorSpec]) -> bool:
    """For a model of fixed cost: whether shape inference will tell the size of all that a run allocates."""
    if any(spec.shape is None for spec in inputs.values()):
        return False
    followed = {"", *(tensor.name for tensor in model.graph.initializer)} - inputs.keys()
    for node in model.graph.node:
        op, reads = node.op_type, node.input[:]
        if op in _WITH_SCRATCH or (op in _POOLS and any(map(_rounds_up, node.attribute))):
            return False
        sizing = _SIZING_INPUTS[plain_domain(node.domain), op]
        if sizing and any(reads[index] not in followed for index in sizing if index < len(reads)):
            return False
        if op in ("Shape", "Size") or (
            op in _FOLLOWED and followed.issuperset(reads) and _keeps_integers(node)
        ):
            followed.update(node.output)
    return True


def _rounds_up(attribute: AttributeProto) -> bool:
    return (attribute.name == "ceil_mode" and attribute.i != 0) or attribute.s.startswith(b"SAME")


def _keeps_integers(node: NodeProto) -> bool:
    return all(
        each.name != "to" or each.i in (TensorProto.INT32, TensorProto.INT64) for each in node.attribute
    )


def _casts_to_string(node: NodeProto) -> bool:
    return any(attribute.name == "to" and attribute.i == TensorProto.STRING for attribute in node.attribute)
