"""Kinds of operation, by the names that autograd gives them.

One that is missing from these lists counts as curved, as a layer if it takes weights, and as hiding any sum below it.
"""

from collections import deque
from collections.abc import Callable

from kfac_layers.graph import Edge, Node, operation, shape_of
from kfac_layers.outputs import is_returned

# These only pick or move entries:
RESHAPES = frozenset(
    {"Alias", "AsStrided", "Clone", "Diagonal", "Expand", "Permute", "ReshapeAlias", "Select", "Slice", "Split"}
    | {"SplitWithSizes", "Squeeze", "T", "ToCopy", "Transpose", "Unbind", "Unfold", "UnsafeSplit", "UnsafeView"}
    | {"Unsqueeze", "View"}
)
SUMS = RESHAPES | frozenset(
    {"Add", "Cat", "ConstantPadNd", "Cumsum", "Flip", "Gather", "Index", "IndexPut", "IndexSelect", "MaskedFill"}
    | {"MaskedSelect", "Mean", "Nansum", "Neg", "NllLoss", "NllLoss2D", "Repeat", "Roll", "Rsub", "Stack", "Sub"}
    | {"Sum", "Trace", "Tril", "Triu", "AvgPool2D", "AdaptiveAvgPool2D", "UpsampleBilinear2D", "UpsampleNearest2D"}
)
CONTRACTIONS = frozenset({"Addmm", "Addmv", "Baddbmm", "Bmm", "Convolution", "Dot", "Mm", "Mv"})
PRODUCTS = CONTRACTIONS | {"Mul", "Where"}  # linear in one operand at a time
ELEMENTWISE = frozenset(
    {"Add", "Cat", "Div", "HuberLoss", "Maximum", "Minimum", "MseLoss", "Mul", "Pow", "SmoothL1Loss", "Stack", "Sub"}
    | {"Where"}
)
LOOKUPS = frozenset({"Embedding", "EmbeddingBag", "Gather", "Index", "IndexSelect"})
KINKS = frozenset(
    {"Abs", "Amax", "Amin", "Clamp", "ClampMax", "ClampMin", "Hardtanh", "LeakyRelu", "Max", "Maximum", "Min"}
    | {"Median", "Minimum", "Relu", "Sort", "Threshold", "Topk", "Where"}
)
LOG_NORMALISERS = frozenset({"LogSoftmax", "Logsumexp", "LogSigmoid"})
NORMALISERS = frozenset({"Softmax", "Sigmoid"})
LOGARITHMS = frozenset({"Log", "Log10", "Log1P", "Log2", "Xlogy"})
GUARDS = frozenset({"Clamp", "ClampMin", "Div", "Where"})  # as probabilities are kept in range, or chosen
VIEWS = frozenset({"Reshape", "ReshapeAlias", "UnsafeView", "View"})
# A sum over the results of these counts each entry of the operands once:
TRANSPARENT = VIEWS | {"Add", "Alias", "Clone", "Neg", "Rsub", "Squeeze", "Stack", "Sub", "ToCopy", "Unsqueeze"}
MASKS = frozenset({"MaskedFill", "Mul", "Where"})
UNREDUCED, MEAN = 0, 1  # how autograd stores a loss function's reduction


def reads_examples(root: Node) -> bool:
    """Whether the node is more than a function of weights. It looks no deeper than it must."""
    pending, seen = deque([root]), {root, None}
    while pending:
        node = pending.popleft()
        if is_returned(node) or brings_in_examples(node, lambda child: child is not None):
            return True
        new = {child for child, _ in node.next_functions} - seen
        seen |= new
        pending += new
    return False


def normalises(node: Node) -> bool:
    return operation(node) in NORMALISERS | LOG_NORMALISERS


def is_loss(node: Node) -> bool:
    return hasattr(node, "_saved_reduction")


def is_mean(node: Node) -> bool:
    return operation(node) == "Mean" or getattr(node, "_saved_reduction", None) == MEAN


def reduced_count(node: Node, operand: Edge) -> float:
    """How many of the operand's entries go into each result. Labels count by their weights, as torch counts them."""
    entries = shape_of(operand).numel() / max(1, shape_of((node, 0)).numel())
    return float(getattr(node, "_saved_total_weight", entries))


def brings_in_examples(node: Node, varies: Callable[[Node], bool]) -> bool:
    """Whether an operation on weights applies them to constants, as `x @ W` and `a * x` do."""
    name, operands = operation(node), node.next_functions
    varying = [edge for edge in operands if varies(edge[0])]
    if name in LOOKUPS or len(varying) == len(operands):
        return name in LOOKUPS
    return name not in ELEMENTWISE or all(shape_of((node, 0)).numel() > shape_of(edge).numel() for edge in varying)
