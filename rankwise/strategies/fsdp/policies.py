"""Which submodules are gathered on their own, and which are recomputed in backward."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from rankwise.errors import ConfigurationError

# A unit costs three collectives a step. Below about a megabyte, that buys too little memory.
SMALLEST_DEFAULT_UNIT = 2**18
_CLASS_COLLECTIONS = (set, frozenset, list, tuple)


def check_policy(option: str, policy: object) -> None:
    if isinstance(policy, (type, *_CLASS_COLLECTIONS)):
        classes = [policy] if isinstance(policy, type) else policy
        usable = all(isinstance(each, type) and issubclass(each, nn.Module) for each in classes)
    else:
        usable = not isinstance(policy, nn.Module) and (callable(policy) or hasattr(policy, "_run_policy"))
    if not usable:
        raise ConfigurationError(
            f"FSDP({option}={policy!r}) is not a policy. Pass a set of nn.Module classes, a function from a module "
            "to True or False, or one of the policies in torch.distributed.fsdp.wrap."
        )


def select(policy: Any, root: nn.Module) -> list[nn.Module]:
    """The submodules that a user's policy picks. A container that cannot be called stands for its members."""
    if isinstance(policy, (type, *_CLASS_COLLECTIONS)):
        classes = policy if isinstance(policy, type) else tuple(policy)
        picked = [module for module in root.modules() if isinstance(module, classes)]
    elif hasattr(policy, "_run_policy"):
        picked = _run_torch_policy(policy, root)
    elif "recurse" in inspect.signature(policy).parameters:
        picked = []
        _run_recursive_policy(policy, root, picked)
    else:
        picked = [module for module in root.modules() if policy(module)]
    return list(dict.fromkeys(each for module in picked if module is not root for each in callable_parts(module)))


def _run_torch_policy(policy: Any, root: nn.Module) -> list[nn.Module]:
    arguments = policy._run_policy(root, ignored_modules=set(), root_kwargs={})
    if names := sorted({name for each in arguments.values() for name in each}):
        raise ConfigurationError(
            f"The policy sets {', '.join(names)} for single modules, which FSDP here sets once for the whole model. "
            "Have it return True or False."
        )
    return list(arguments)


def _run_recursive_policy(policy: Callable[..., bool], module: nn.Module, picked: list[nn.Module]) -> int:
    """The protocol of ``size_based_auto_wrap_policy`` and its like. Returns the number of elements claimed."""
    size = _size(module)
    if not policy(module=module, recurse=True, nonwrapped_numel=size):
        return 0
    claimed = sum(_run_recursive_policy(policy, child, picked) for child in module.children())
    if not policy(module=module, recurse=False, nonwrapped_numel=size - claimed):
        return claimed
    picked.append(module)
    return size


def callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            yield from callable_parts(child)


def repeated_blocks(module: nn.Module, smallest: int = 0) -> list[nn.Module]:
    """The outermost layers that a ``ModuleList`` or ``Sequential`` holds several of, such as a transformer's."""
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(child) for child in module.children())
    blocks = []
    for child in module.children():
        is_block = is_stack and kinds[type(child)] > 1 and _size(child) >= max(smallest, 1)
        if not is_block:
            blocks += repeated_blocks(child, smallest)
        elif isinstance(child, nn.Sequential):  # perhaps a whole stage
            blocks += repeated_blocks(child, smallest) or [child]
        else:
            blocks += callable_parts(child)
    return list(dict.fromkeys(blocks))


def self_contained(candidates: Iterable[nn.Module], root: nn.Module) -> list[nn.Module]:
    """Those that share no parameter with the rest of the model: tied parameters must be gathered together."""
    everywhere = _uses(root)
    places = Counter(module for _, module in root.named_modules(remove_duplicate=False))
    return [
        module
        for module in candidates
        if all(uses * places[module] == everywhere[parameter] for parameter, uses in _uses(module).items())
    ]


def kept_whole(root: nn.Module, ignored: Iterable[Any], *, own_parameters: bool) -> list[nn.Parameter]:
    """The parameters that are not sharded: the user's choice, those that cannot be, and perhaps ``root``'s own."""
    modules = list(root.modules())
    classes = tuple(each for each in ignored if isinstance(each, type))
    named = [each for each in ignored if not isinstance(each, type)]
    if strangers := [type(each).__name__ for each in named if each not in modules]:
        raise ConfigurationError(
            f"FSDP(ignored_modules=...) holds a {strangers[0]} that is no part of the model. If the model is built "
            "later, pass the class instead."
        )
    named += [each for each in modules if isinstance(each, classes) or getattr(each, "sparse", None) is True]
    chosen = {parameter for module in named for parameter in module.parameters()}
    if own_parameters:
        chosen.update(root.parameters(recurse=False))
    return [each for each in root.parameters() if each in chosen or each.dim() == 0 or each.is_complex()]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
