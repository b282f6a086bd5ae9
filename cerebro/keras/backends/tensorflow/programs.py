"""Reading a traced step: whether XLA suits its operations, and whether another step is the same."""

import hashlib
from typing import Any

import tensorflow as tf

from cerebro.keras.backends.tensorflow import internals

# XLA gives these TensorFlow's results, to rounding, and is not slower at them on a CPU. Among
# those left out, it draws other random numbers, skips an Assert, and clamps a gather's indices.
_SUITED = """
    Placeholder Const NoOp Identity IdentityN StopGradient EnsureShape If StatelessIf
    PartitionedCall StatefulPartitionedCall XlaOptimizationBarrier
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp
    Shape ShapeN Size Rank Range Fill ZerosLike OnesLike Cast Bitcast OneHot Reshape ExpandDims
    Squeeze Transpose InvertPermutation Pack Unpack ConcatV2 ConcatOffset Split SplitV Slice
    StridedSlice StridedSliceGrad Pad Tile ReverseV2 BroadcastTo BroadcastArgs
    BroadcastGradientArgs DynamicStitch
    MatMul BatchMatMulV2 BatchMatMulV3 Einsum BiasAdd BiasAddGrad
    Add AddV2 AddN Sub Mul MulNoNan RealDiv DivNoNan FloorDiv FloorMod Pow Neg Abs Sign Square
    SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad Reciprocal ReciprocalGrad Exp Expm1 Log Log1p
    Sin Cos Erf Erfc Floor Ceil Round Maximum Minimum Select SelectV2 IsNan IsInf IsFinite
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    BitwiseAnd BitwiseXor RightShift
    Sum Mean Prod Max Min All Any ArgMax ArgMin Cumsum UnsortedSegmentSum L2Loss
    Relu ReluGrad Relu6 Relu6Grad LeakyRelu LeakyReluGrad Elu EluGrad Selu SeluGrad Sigmoid
    SigmoidGrad Tanh TanhGrad Softplus SoftplusGrad Softsign SoftsignGrad Softmax LogSoftmax
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
"""


def find_unsuited(step: Any) -> str | None:
    """Names the first of a concrete function's operations that keeps it from XLA."""
    graph, suited = step.graph.as_graph_def(), set(_SUITED.split())
    nested = [node for function in graph.library.function for node in function.node_def]
    found = {node.op for node in [*graph.node, *nested] if not _gathers_axes(node)}
    return min(found - suited, default=None)


def _gathers_axes(node: Any) -> bool:
    """Whether it is the gather from a shape that the gradient of a mean makes."""
    is_of_shape = node.op == "GatherV2" and node.attr["Tparams"].type == tf.int32
    return bool(is_of_shape and node.name.startswith("gradient_tape/"))


def digest_step(step: Any) -> bytes:
    """Digests all that a concrete function computes, but for the values in its variables."""
    graph = step.graph.as_graph_def()
    library = {function.signature.name: function for function in graph.library.function}
    # A nested function's name ends in a count of all that the process has traced.
    nodes, called = list(graph.node), []
    for node in nodes:
        if "_gradient_op_type" in node.attr:  # likewise; the gradient's operations are traced
            del node.attr["_gradient_op_type"]
        for callee in (node.attr[name].func for name in sorted(node.attr)):
            if callee.name in library and callee.name not in called:
                called.append(callee.name)
                nodes += library[callee.name].node_def
            if callee.name in library:
                callee.name = str(called.index(callee.name))
    functions = [library[name] for name in called]
    for function in functions:
        function.signature.name = ""
    parts = [each.SerializeToString(deterministic=True) for each in (*graph.node, *functions)]
    constants = filter(internals.is_eager_tensor, step.captured_inputs)
    parts += [tf.io.serialize_tensor(tensor).numpy() for tensor in constants]
    parts.append(repr([step.structured_input_signature, step.structured_outputs]).encode())
    parts.append(repr([tensor.name for tensor in (*step.inputs, *step.outputs)]).encode())
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
