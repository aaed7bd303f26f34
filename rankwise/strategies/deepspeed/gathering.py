"""When stage 3 gathers and frees parameters, where DeepSpeed's own rules would hang or fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError, RankwiseError
from rankwise.strategies.deepspeed.building import Sharded, is_whole
from rankwise.strategies.redirect import intercept
from rankwise.strategies.routes import Routes

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

# Where a rank without gradients can be while others are elsewhere.
_WANTS = "gather for evaluation of "
_END_OF_CALL = "end of generate()"
_END_OF_PASS = "end of evaluation"


class Gathering:
    """Every gather needs all ranks, so they first compare their routes on the host.

    With gradients, routes that differ are an error. Without, each rank also sends its parts of what only others want,
    until all have finished. So texts may end at different lengths.
    """

    def __init__(
        self, offload: DeepSpeedZeRoOffload, module: nn.Module, routes: Routes, collective: Collective
    ) -> None:
        self._offload, self._routes, self._collective = offload, routes, collective
        self._coordinator = offload.get_param_coordinator()
        self._by_name: dict[str, Any] = dict(module.named_parameters())
        self._layer_names = {layer: name for name, layer in module.named_modules()}
        self._model = f"model {module.ds_id}'s "
        """Another model of the loop may have parameters of the same names."""
        self.can_help = all(each.ds_tensor.final_location != "nvme" for each in self._by_name.values())
        """Whether a rank has its parts at hand for the others."""
        self._helping = self._diverged = self._holding = False
        self._in_backward: set[Any] = set()
        """The layers that this backward pass has entered."""
        for name, parameter in self._by_name.items():
            parameter.ds_name = name
            intercept(parameter, "all_gather", partial(self._gather_now, parameter))
            intercept(parameter, "all_gather_coalesced", self._gather_later)
        intercept(offload, "pre_sub_module_forward_function", self._before_forward)
        intercept(offload, "pre_sub_module_backward_function", self._before_backward)
        intercept(self._coordinator, "release_sub_module", self._release)
        intercept(self._coordinator, "reset_step", self._start_pass)
        for parameter in offload.persistent_parameters:
            parameter.is_external_param = True  # or DeepSpeed frees them too, until it has traced a step
        self.gather_small()

    def gather_small(self) -> None:
        """Collective. Hooks read and clamp small parameters, and can rely on finding them whole."""
        if missing := [each for each in self._offload.persistent_parameters if not is_whole(each)]:
            missing[0].all_gather(missing)

    def drop_prefetched(self) -> None:
        self._coordinator._clean_inflight_param_registry()

    def free_all(self) -> None:
        self._holding = False
        self._offload.empty_partition_cache()

    # Routes.

    def _start_pass(self, reset: Callable[[], None]) -> None:
        self._routes.compare("the start of a forward pass")
        reset()

    @contextmanager
    def running(self, *, evaluating: bool) -> Iterator[None]:
        """Around a forward pass, or a call of ``generate`` within one."""
        was_helping, self._helping = self._helping, evaluating and self.can_help
        try:
            yield
            if not self._helping:
                self._routes.compare("the end of the forward pass")
            elif was_helping:
                while any(place.startswith(_WANTS) for place in self._meet(_END_OF_CALL)):
                    pass
            else:
                while set(self._meet(_END_OF_PASS)) - {_END_OF_PASS}:
                    pass
                self._forget_route()
        finally:
            self._helping = was_helping

    def _gather_now(
        self,
        own: Sharded,
        gather: Callable[..., Any],
        param_list: list[Sharded] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._got_by_meeting([own] if param_list is None else param_list)
        return gather(param_list, *args, **kwargs)  # which skips those that are whole

    def _gather_later(self, gather: Callable[..., Any], params: list[Sharded], *args: Any, **kwargs: Any) -> Any:
        if not self._got_by_meeting(params):
            return gather(params, *args, **kwargs)
        for parameter in params:  # DeepSpeed expects to wait for them
            parameter.ds_status = type(parameter.ds_status).INFLIGHT
        arriving = list(params)

        def wait(**_: Any) -> None:
            while arriving:
                _mark_whole(arriving.pop())

        return SimpleNamespace(wait=wait)

    def _got_by_meeting(self, parameters: list[Sharded]) -> bool:
        names = sorted(each.ds_name for each in parameters if each.ds_status.name == "NOT_AVAILABLE")
        if self._helping:
            return bool(names and self._meet(_WANTS + "\n".join(names)))
        self._routes.compare(f"a gather of {', '.join(names)}")
        return False

    @torch.no_grad()
    def _meet(self, place: str) -> list[str]:
        """Where each rank is, once all have what they want. Empty if they came by one route, which DeepSpeed serves."""
        found = self._routes.meet(self._model + place, tolerated=(self._model,))
        places = [each.removeprefix(self._model) for each in found]
        self._diverged |= bool(places)
        own = set(_wanted(place))
        for name in dict.fromkeys(name for each in places for name in _wanted(each)):
            parameter = self._by_name[name]
            parts = self._collective.all_gather(parameter.ds_tensor.to(self._collective.device))
            if name in own:
                parameter.data = parts.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
                _mark_whole(parameter)
        return places

    def _forget_route(self) -> None:
        """DeepSpeed decides what to gather by its trace and by what is whole, so make both alike on all ranks again."""
        if self._diverged:
            self._diverged = False
            if not self._coordinator.is_invalid_trace():
                self._coordinator._invalidate_trace()
            for parameter in self._by_name.values():
                if is_whole(parameter) and not (parameter.ds_persist or parameter.ds_active_sub_modules):
                    parameter.partition()

    # Layers.

    def _before_forward(self, fetch: Callable[[nn.Module], None], layer: nn.Module) -> None:
        if name := self._layer_names.get(layer):
            self._routes.note(f"the layer {name}")
        fetch(layer)

    def _before_backward(self, fetch: Callable[[nn.Module], None], layer: Any) -> None:
        self._routes.note(f"the backward pass of {self._layer_names.get(layer) or 'the model'}")
        self._in_backward.add(layer)
        # With create_graph, the new graph uses weights where DeepSpeed has no hook to gather them.
        self._holding |= torch.is_grad_enabled()
        if torch._C._autograd._get_current_graph_task_keep_graph():
            layer.applied_pre_backward_ref_cnt += 1  # or it would gather for the first backward pass only
        fetch(layer)

    def _release(self, release: Callable[..., None], layer: nn.Module, forward: bool = False) -> None:
        if not self._holding:
            release(layer, forward=forward)

    @contextmanager
    def differentiating(self, loss: Tensor) -> Iterator[None]:
        """Around a step's own backward pass."""
        self._in_backward.clear()
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, RankwiseError | torch.OutOfMemoryError) or not (name := self._bypassed(loss)):
                raise
            raise ConfigurationError(
                f"The loss reaches {name} without passing through the output of the module that uses it, so ZeRO "
                "stage 3 had not gathered it for the backward pass. Return that term from the module's forward, or "
                "use strategy='deepspeed_stage_2'."
            ) from error
        self._holding = False

    def _bypassed(self, loss: Tensor) -> str | None:
        """An empty parameter that the backward pass could reach although no layer has gathered it."""
        gathered = {each for layer in self._in_backward for each in _gathered_for(layer)}
        nodes: list[Any] = [loss.grad_fn]
        seen = {None}
        while nodes:
            node = nodes.pop()
            if node in seen or (hasattr(node, "pre_backward_function") and node.module not in self._in_backward):
                continue
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            if not is_whole(parameter := getattr(node, "variable", None)) and parameter not in gathered:
                return str(node.variable.ds_name)
        return None


def _wanted(place: str) -> list[str]:
    return place.removeprefix(_WANTS).split("\n") if place.startswith(_WANTS) else []


def _gathered_for(layer: Any) -> list[Tensor]:
    return [*layer.parameters(recurse=False), *layer._external_params.values()]


def _mark_whole(parameter: Sharded) -> None:
    parameter.ds_status = type(parameter.ds_status).AVAILABLE
