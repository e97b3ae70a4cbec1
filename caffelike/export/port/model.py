"""model.py: the class Net."""

from collections.abc import Iterator, Sequence

from caffelike.errors import InputError
from caffelike.export.port.code import Code, Module, Routine, Slot, Statement
from caffelike.export.port.functions import OWNER, Body, needed_for, reads
from caffelike.export.port.library import LIBRARY
from caffelike.export.port.plugins import with_plugins
from caffelike.export.port.syntax import identifier, indented
from caffelike.export.project import MODEL_ALONE

# A longer one needs brackets, within which it is wrapped.
_LONGEST_BARE_TUPLE = 83


class Model:
    """What the train, test and deploy nets all compute is one method, which they all call."""

    def __init__(self, code: Code) -> None:
        self.code, self.deploy = code, code.routines[-1]
        self.title = identifier(self.deploy.plan.graph.name, "The net", ())
        # Modules with copies of weights that Caffe shares, since torch cannot tie them.
        self.untied: list[Module] = []
        # For the state_dict's keys of tied weights, the key under which torch lists them.
        self.owners: dict[str, str] = {}
        lists = [needed_for(routine.statements, routine.results) for routine in code.routines]
        common = set(lists[0]).intersection(*lists[1:])
        self._trunk = [statement for statement in lists[0] if statement in common]
        self._tails = [[s for s in statements if s not in common] for statements in lists]
        wanted = {token for tail in self._tails for s in tail for token in reads(s)}
        wanted.update(token for routine in code.routines for token in routine.results)
        self._gives = [token for s in self._trunk for token in s.targets if token in wanted]
        read = {token for statement in self._trunk for token in reads(statement)}
        self._takes = [token for token in self.deploy.inputs if token in read]
        self._trunk_name = self._name_trunk()

    def _name_trunk(self) -> str | None:
        """None if it is all of `forward`, or nothing."""
        deploy, tail = self.deploy, self._tails[-1]
        is_forward = sorted(self._gives) == sorted(deploy.results) and self._takes == deploy.inputs
        if len(self._tails) == 1 or not self._trunk or (is_forward and not tail):
            self._gives = deploy.results
            return None
        are_logits = tail and all(s.expression.startswith("F.softmax") for s in tail)
        return self.code.attribute_names.claim("logits" if are_logits else "features")

    def statements(self, routine: Routine) -> list[Statement]:
        """Those of a net, with a call for the common ones."""
        if not self._trunk or (routine is self.deploy and not self._trunk_name):
            return routine.statements
        function = f"{OWNER}.{self._trunk_name}" if self._trunk_name else OWNER
        shared = Statement(tuple(self._gives), f"{function}({', '.join(self._takes)})")
        return [shared, *self._tails[self.code.routines.index(routine)]]

    def source(self) -> str:
        deploy, pinning = self.deploy, list(self._pinning())
        start = ["super().__init__()", *self._construction()]
        start += ["self.train()"] if pinning else []
        lines = ["def __init__(self) -> None:", *indented(start)]
        lines += self._method("forward", deploy.inputs, self.statements(deploy), deploy.results)
        if self._trunk_name:
            lines += self._method(self._trunk_name, self._takes, self._trunk, self._gives)
        if pinning:
            lines += [
                "",
                'def train(self, mode: bool = True) -> "Net":',
                '    """The net\'s definition holds some layers in one mode."""',
                *indented(["super().train(mode)", *pinning, "return self"]),
            ]
        text = "\n".join(["class Net(nn.Module):", *indented(lines)])
        plugins = {x.step: x.plugin for x in self.code.modules.values() if x.plugin}
        return with_plugins(LIBRARY.write(f"{self.title}, ported from Caffe.", text), plugins)

    def _method(
        self, name: str, inputs: list[str], statements: Sequence[Statement], results: list[str]
    ) -> list[str]:
        body = Body(self.code, inputs, statements, results, "self")
        parameters = ", ".join(["self", *(f"{name}: Tensor" for name in body.parameters)])
        kind = "Tensor" if len(results) == 1 else "tuple[Tensor, ...]"
        returned = ", ".join(body.results)
        if len(results) > 1 and len(returned) > _LONGEST_BARE_TUPLE:
            returned = f"({returned})"
        lines = [*body.lines, f"return {returned}"]
        return ["", f"def {name}({parameters}) -> {kind}:", *indented(lines)]

    def _construction(self) -> Iterator[str]:
        """A module whose weights are all another's is that module; single weights are tied."""
        twins: dict[object, Module] = {}
        holders: dict[int, tuple[Module, Slot | None]] = {}
        for module in self.code.modules.values():
            weights = tuple(map(id, module.parameters))
            twin = twins.setdefault((module.constructor, weights, str(module.pins)), module)
            if weights and twin is not module:
                yield f"self.{module.name} = self.{twin.name}"
                self.owners |= {module.key(slot): twin.key(slot) for slot in module.slots}
                continue
            yield f"self.{module.name} = {module.constructor}"
            yield from (line.format(f"self.{module.name}") for line in module.afterwards)
            statistics = weights[0] if module.has_statistics else None
            if statistics and holders.setdefault(statistics, (module, None))[0] != module:
                self.untied.append(module)
            for slot in module.slots:
                holder, first = holders.setdefault(id(slot.parameter), (module, slot))
                if first is slot:
                    continue
                if (
                    first
                    and first.view().shape == slot.view().shape
                    and first.blob.transposed_in_port == slot.blob.transposed_in_port
                ):
                    yield f"self.{module.key(slot)} = self.{holder.key(first)}"
                    self.owners[module.key(slot)] = holder.key(first)
                else:
                    self.untied.append(module)

    def require_tied(self) -> None:
        for module in self.untied:
            raise InputError(
                f"{module.step.place}: torch cannot share these weights as Caffe does (in another "
                f"shape, or BatchNorm's statistics alone); {MODEL_ALONE}"
            )

    def _pinning(self) -> Iterator[str]:
        modules = [module for module in self.code.modules.values() if module.pins]
        for action in ("eval()", "train()", "train(not mode)"):
            held = [module for module in modules if _pinned_action(module) == action]
            for kind in dict.fromkeys(map(_class_of, held)):
                members = [module for module in held if _class_of(module) == kind]
                everyone = [m for m in self.code.modules.values() if _class_of(m) == kind]
                if len(members) == 1:
                    yield f"self.{members[0].name}.{action}"
                elif members == everyone:
                    yield "for module in self.modules():"
                    yield f"    if isinstance(module, {kind}):"
                    yield f"        module.{action}"
                else:
                    yield f"for module in ({', '.join(f'self.{m.name}' for m in members)}):"
                    yield f"    module.{action}"


def _class_of(module: Module) -> str:
    return module.constructor.partition("(")[0]


def _pinned_action(module: Module) -> str | None:
    """A module that only one kind of net has is held in the other as it is in that."""
    [some, *_] = module.pins.values()
    in_train, in_test = (module.pins.get(is_train, some) for is_train in (True, False))
    modes = (in_train is not False, in_test is True)
    actions = {(False, False): "eval()", (True, True): "train()", (False, True): "train(not mode)"}
    return actions.get(modes)
