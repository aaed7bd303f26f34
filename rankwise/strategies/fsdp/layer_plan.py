"""Which layers tensor parallelism splits, and how: by the user's plan, or by a Hugging Face model's own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from rankwise.errors import ConfigurationError
from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies.replicas import listed

Styles = dict[nn.Module, ParallelStyle]
Names = Mapping[nn.Module, str]

NAMED_STYLES: Mapping[str, ParallelStyle] = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    **dict.fromkeys(
        ("colwise_gather_output", "colwise_rep", "embedding_colwise"), ColwiseParallel(output_layouts=Replicate())
    ),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), RowwiseParallel(input_layouts=Replicate())
    ),
    # A norm of each head. Whichever dimension is said to be split, the ranks' gradients are added up.
    "replicated_with_grad_allreduce": SequenceParallel(sequence_dim=0, use_local_output=True),
}
"""transformers' names."""

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
_HEAD_COUNT = re.compile(r"(n|num)?_?(attention_|key_value_|kv_)?heads?")
_ATTENTION = re.compile(r"(?i)att(n|ention)|\b(w_?|to_)?(q|k|v|kv|qkv|query|key|value)(_proj)?\b")


def from_plan(root: nn.Module, plan: Mapping[str, ParallelStyle | str], *, must_match: bool) -> Styles:
    """A key that names nothing from the top may start further down, so that one plan serves a network in any module."""
    styles: Styles = {}
    keys: dict[nn.Module, str] = {}
    for key, style in plan.items():
        layers = _matching(root, key) or [each for below in root.modules() for each in _matching(below, key)]
        if must_match and not layers:
            linear = [name for name, each in root.named_modules() if isinstance(each, nn.Linear | nn.Embedding)]
            raise ConfigurationError(
                f"FSDP(plan=...) names {key!r}, which matches no submodule of {type(root).__name__}. Use the names of "
                f"named_modules(), with * for any one part. The layers that can be split: {listed(linear) or 'none'}."
            )
        for layer in layers:
            if keys.setdefault(layer, key) != key:
                raise ConfigurationError(f"FSDP(plan=...) names one module as {keys[layer]!r} and {key!r}. Keep one.")
            styles[layer] = NAMED_STYLES[style] if isinstance(style, str) else style
    return styles


def from_models(root: nn.Module, names: Names) -> Styles:
    """The plans of the Hugging Face models inside ``root``, without the parts that torch's styles cannot express."""
    styles: Styles = {}
    whole: dict[nn.Module, None] = {}
    for model in root.modules():
        for key, name in (vars(model).get("_tp_plan") or {}).items():
            parent, _, last = key.rpartition(".")
            style = NAMED_STYLES.get(name)
            for owner in _matching(model, parent):
                layers = _matching(owner, last)
                if style is not None and all(_is_plain(base_of(each), style) for each in layers):
                    styles |= dict.fromkeys(layers, style)
                    is_usable = last not in owner._parameters
                else:  # a layer that takes and gives whole tensors may stay as it is
                    is_usable = isinstance(style, ColwiseParallel | RowwiseParallel) and not (
                        gives_parts(style) or takes_parts(style)
                    )
                if not is_usable:
                    whole[owner] = None
    if whole:
        rank_zero_warn(
            f"tensor_parallel does not split {listed([names[each] for each in whole])}: the model's plan for them "
            "needs more than torch's parallel styles. They are sharded over the data-parallel ranks only."
        )
    left_out = {each for owner in whole for each in owner.modules()}
    styles = {layer: style for layer, style in styles.items() if layer not in left_out}
    for owners in _unequal_ties(root, styles):
        styles = {layer: style for layer, style in styles.items() if base_of(layer) not in owners}
    return styles


def with_adapters(styles: Styles, names: Names) -> Styles:
    """The styles of the layers inside peft's LoRA layers, in place of theirs."""
    expanded: Styles = {}
    for layer, style in styles.items():
        expanded[base_of(layer)] = style
        if base_of(layer) is layer or not (gives_parts(style) or takes_parts(style)):
            continue
        if not hasattr(layer, "lora_A") or getattr(layer, "lora_variant", None):
            raise ConfigurationError(
                f"tensor_parallel cannot split {names[layer]}, whose adapter is not a plain LoRA. Use LoRA without "
                "DoRA or another variant, or leave these layers out of FSDP(plan=...)."
            )
        expanded |= dict.fromkeys(layer.get_submodule("lora_B" if gives_parts(style) else "lora_A").children(), style)
    return expanded


def check(root: nn.Module, styles: Styles, names: Names, size: int) -> None:
    """Refuse what torch would fail on in the first step, or get wrong."""
    for parent in root.modules():
        for name, layer in parent.named_children():
            if isinstance(style := styles.get(layer), ColwiseParallel | RowwiseParallel):
                base = base_of(layer)
                if not isinstance(base, nn.Linear | nn.Embedding):
                    raise ConfigurationError(
                        f"{type(style).__name__} splits nn.Linear and nn.Embedding, and {names[layer]} is a "
                        f"{type(base).__name__}. Name the layers inside it, or leave it out of FSDP(plan=...)."
                    )
                if isinstance(base, nn.Linear) and gives_parts(style):
                    _check_heads(parent, name, base.out_features, names[layer], size)
                    _check_width(base.out_features, f"outputs of {names[layer]}", size)
                elif isinstance(base, nn.Linear) and takes_parts(style):
                    _check_width(base.in_features, f"inputs of {names[layer]}", size)
    for owners in _unequal_ties(root, styles):
        raise ConfigurationError(
            f"{' and '.join(names[each] for each in owners)} share a weight, which FSDP(plan=...) must split alike. "
            "Give an embedding RowwiseParallel(input_layouts=Replicate()) and its output layer ColwiseParallel, or "
            "leave both out."
        )


def warn_of_fused_layers(root: nn.Module, styles: Styles, names: Names) -> None:
    fused = [
        names[columns[0]]
        for columns, row in pairs(root, styles).values()
        if len(columns) == 1 and getattr(columns[0], "out_features", None) != getattr(row, "in_features", None)
    ]
    if fused:
        rank_zero_warn(
            f"{listed(fused)} seem to hold several projections each. A rank gets consecutive outputs, so chunk() or "
            "split() would mix the projections up. Unless their outputs are ordered by head, use separate layers, or "
            "ColwiseParallel(output_layouts=Replicate()) and then RowwiseParallel(input_layouts=Replicate())."
        )


def pairs(root: nn.Module, styles: Styles) -> dict[nn.Module, tuple[list[nn.Module], nn.Module]]:
    """By module, such as an attention or an MLP: the layers that split its activations, and the one that joins them."""
    found = {}
    for parent in root.modules():
        columns = [each for each in parent.children() if gives_parts(styles.get(each))]
        rows = [each for each in parent.children() if takes_parts(styles.get(each))]
        if columns and len(rows) == 1:
            found[parent] = (columns, rows[0])
    return found


def gives_parts(style: ParallelStyle | None) -> bool:
    """Whether the layer returns an ordinary tensor with some of its features."""
    return isinstance(style, ColwiseParallel) and style.use_local_output and style.output_layouts == (Shard(-1),)


def takes_parts(style: ParallelStyle | None) -> bool:
    return isinstance(style, RowwiseParallel) and style.input_layouts == (Shard(-1),)


def base_of(layer: nn.Module) -> nn.Module:
    """The layer that an adapter wraps."""
    return dict(layer.named_children()).get("base_layer", layer)


def _matching(module: nn.Module, pattern: str) -> list[nn.Module]:
    """As ``parallelize_module`` reads its keys."""
    found = [module]
    for part in pattern.split(".") if pattern else ():
        found = [child for each in found for name, child in each.named_children() if fnmatchcase(name, part)]
    return found


def _is_plain(layer: nn.Module, style: ParallelStyle) -> bool:
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return True
    return type(layer).forward in (nn.Linear.forward, nn.Embedding.forward)


def _unequal_ties(root: nn.Module, styles: Styles) -> list[list[nn.Module]]:
    by_base = {base_of(layer): style for layer, style in styles.items()}

    def split_along(layer: nn.Module) -> object:
        if isinstance(style := by_base.get(layer), ColwiseParallel | RowwiseParallel):
            return int(isinstance(style, ColwiseParallel) == isinstance(layer, nn.Embedding))
        return type(style)

    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for layer in root.modules():
        for parameter in layer.parameters(recurse=False):
            owners[parameter].append(layer)
    return [layers for layers in owners.values() if len({split_along(each) for each in layers}) > 1]


def _check_heads(parent: nn.Module, own_name: str, width: int, name: str, size: int) -> None:
    if not _ATTENTION.search(f"{type(parent).__name__} {own_name}"):
        return
    numbers = {key: value for key, value in vars(parent).items() if type(value) is int and value > 0}
    # The size comes first: code that was written for tensor parallelism may have divided its counts already.
    counts = [width // numbers[key] for key in _HEAD_SIZES if key in numbers and width % numbers[key] == 0]
    for count in counts or [value for key, value in numbers.items() if _HEAD_COUNT.fullmatch(key)]:
        if count % size:
            raise ConfigurationError(
                f"tensor_parallel={size} does not divide the {count} attention heads of {name}. Pass a number that "
                "divides the counts of query heads and of key and value heads, or a plan that leaves attention out."
            )


def _check_width(width: int, what: str, size: int) -> None:
    if width % size:
        raise ConfigurationError(
            f"tensor_parallel={size} does not divide the {width} {what}. Pass a number that does, or a plan that "
            "leaves this layer and its partners out."
        )
