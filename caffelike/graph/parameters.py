"""The parameter table: which blobs are one parameter, and at what rates they train."""

import math

from caffelike import glog
from caffelike.errors import require
from caffelike.formats.blobs import describe
from caffelike.formats.schema import ParamSpec
from caffelike.graph.model import Parameter, Step, Use

_MULTIPLIERS = ("lr_mult", "decay_mult")


class ParameterTable:
    def __init__(self, force_backward: bool) -> None:
        self._force_backward = force_backward
        self._parameters: list[Parameter] = []
        self._by_name: dict[str, Parameter] = {}
        self._explicit: set[tuple[Parameter, str]] = set()

    def add(self, step: Step) -> None:
        for index, blob in enumerate(step.layer.declared):
            spec = step.spec.param[index] if index < len(step.spec.param) else ParamSpec()
            learns = not blob.statistic and (
                spec.lr_mult != 0 or self._force_backward or blob.never_frozen
            )
            use = Use(step, blob, learns)
            parameter = self._by_name.get(spec.name)
            if parameter is None:
                parameter = Parameter([use])
                self._parameters.append(parameter)
                if spec.name:
                    self._by_name[spec.name] = parameter
            else:
                _share(parameter, use, spec)
            for multiplier in filter(spec.HasField, _MULTIPLIERS):
                self._set(parameter, multiplier, spec)

    def _set(self, parameter: Parameter, multiplier: str, spec: ParamSpec) -> None:
        """Users of one parameter need not all give a multiplier, but those that do must agree."""
        value, earlier = getattr(spec, multiplier), getattr(parameter, multiplier)
        require(
            value == earlier or (parameter, multiplier) not in self._explicit,
            f"param {spec.name!r} has {multiplier} {value:g} here, but {earlier:g} earlier",
        )
        self._explicit.add((parameter, multiplier))
        setattr(parameter, multiplier, value)

    def finish(self) -> list[Parameter]:
        for parameter in self._parameters:
            trained = any(use.learns for use in parameter.uses)
            for use in parameter.uses:
                use.blob.detached = trained and not use.learns
        return self._parameters


def _share(parameter: Parameter, use: Use, spec: ParamSpec) -> None:
    owner = parameter.uses[0]
    index = [blob.name for blob in owner.step.layer.declared].index(owner.blob.name)
    glog.say(
        "net.cpp:465",
        f"Sharing parameters '{spec.name}' owned by layer '{owner.step.name}', param index {index}",
    )
    ours, theirs = use.blob.shape, owner.blob.shape
    permissive = spec.share_mode == spec.PERMISSIVE
    require(
        math.prod(ours) == math.prod(theirs) if permissive else ours == theirs,
        f"param {spec.name!r} is {describe(ours)} here, "
        f"but {describe(theirs)} in layer {owner.step.name!r}",
    )
    parameter.uses.append(use)
