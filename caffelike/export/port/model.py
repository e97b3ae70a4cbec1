"""model.py: the class Net."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from caffelike.errors import InputError, require
from caffelike.export.port.blocks import Folding
from caffelike.export.port.code import Code, Module, Routine, Slot, Statement, attribute
from caffelike.export.port.functions import MODULE, OWNER, Body, needed_for, reads
from caffelike.export.port.library import LIBRARY
from caffelike.export.port.plugins import definitions_for, with_plugins
from caffelike.export.port.syntax import Source, identifier, indented, source_of
from caffelike.export.project import MODEL_ALONE
from caffelike.layers.op import Op
from caffelike.names import Names

_READING_LOGITS = ("F.softmax", "torch.sigmoid", "argmax")


@dataclass
class _Method:
    inputs: list[str]
    statements: list[Statement]
    results: list[str]


@dataclass
class _Head:
    """A classifier's last layer with weights."""

    module: Module
    op: Op
    statement: Statement
    logits: str


def deploy_model(code: Code) -> "Model":
    """The port without a solver, whose keys all folded ports of the net have."""
    return Model(Code([code.routines[-1].plan]))


class Model:
    """What the train, test and deploy nets all compute is one method, which they all call."""

    def __init__(self, code: Code, classes: int | None = None) -> None:
        self.classes = classes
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
        self._plugins = {x.step: x.plugin for x in code.modules.values() if x.plugin}
        copied = [x for pair in self._plugins.items() for x in definitions_for(*pair)]
        self._class_names = Names([*LIBRARY.names, *(name for x in copied for name in x.names)])
        self.head = self._find_head(lists[-1])
        if classes:
            self._require_one_head()
        self.folding = self._fold(wanted)
        self._trunk, self._trunk_name = self.folding.statements, self._name_trunk()
        forward = _Method(self.deploy.inputs, self.statements(self.deploy), self.deploy.results)
        self.methods = {"forward": forward}
        # A layer may have taken the name `logits` or `features`.
        self.exposed = {"logits": "logits"} if self._trunk_name == "logits" else {}
        if self._trunk_name:
            self.methods[self._trunk_name] = _Method(self._takes, self._trunk, self._gives)
        if self.head:
            self._expose(self.head)

    def _find_head(self, statements: Sequence[Statement]) -> _Head | None:
        """Only layers without weights, such as pooling and Softmax, lead on to the one output."""
        if len(self.deploy.results) != 1 or not statements:
            return None
        [output], [token] = self.deploy.plan.outputs.values(), self.deploy.results
        is_flat = all(length == 1 for length in output.shape[2:])
        is_activated = statements[-1].expression.startswith(("F.", "torch."))
        logits = token if is_flat and not is_activated else None
        for statement in reversed(statements):
            if statement.targets != (token,) or len(reads(statement)) != 1:
                break
            for module in map(self.code.modules.__getitem__, MODULE.findall(statement.expression)):
                if logits and module.op and module.op.target in (nn.Linear, nn.Conv2d):
                    return _Head(module, module.op, statement, logits)
                if module.parameters:
                    return None
            [token] = reads(statement)
            logits = token if statement.expression.startswith(_READING_LOGITS) else logits
        return None

    def _require_one_head(self) -> None:
        require(
            self.head,
            f"{self.deploy.plan.graph.source}: --classes needs a net with one output, whose last "
            "weights are an InnerProduct's or a Convolution's; --outputs can end the net there",
        )
        assert self.head
        own = set(map(id, self.head.module.parameters))
        for module in self.code.modules.values():
            is_tied = module is not self.head.module and own & set(map(id, module.parameters))
            require(
                not is_tied and (module.is_deployed or not module.parameters),
                f"{module.step.place}: --classes replaces only {self.head.module.step.name!r}, but "
                "these weights may depend on the classes too; change num_output in the prototxt",
            )

    def _fold(self, wanted: set[str]) -> Folding:
        """Weights must fit the port with a solver and without, so both fold alike or this not."""
        code, head = self.code, self.head.statement if self.head else Statement((), "")
        kept = {*wanted, *reads(head), *MODULE.findall(head.expression)}
        folding = Folding(code, self._trunk, kept, self._class_names)
        if folding.paths and len(code.routines) > 1:
            alone = deploy_model(code).folding.paths
            keys = [{m.name: x[m] for m in x if m.parameters} for x in (folding.paths, alone)]
            if keys[0] != keys[1]:
                folding = Folding(code, self._trunk, list(code.modules), self._class_names)
        for module, path in folding.paths.items():
            module.path = path
        return folding

    def _expose(self, head: _Head) -> None:
        """Give a classifier the methods `logits` and `features`."""
        if self._trunk_name != "logits":
            self._split("logits", head.logits)
        # The features are what the head takes, so they are flattened already.
        module, argument = head.statement.expression.removesuffix(")").split("(", 1)
        features = argument if argument.isidentifier() else self.code.new_token("features")
        for method in self.methods.values():
            if features != argument and head.statement in method.statements:
                at = method.statements.index(head.statement)
                method.statements = list(method.statements)
                method.statements[at : at + 1] = [
                    Statement((features,), argument),
                    Statement(head.statement.targets, f"{module}({features})"),
                ]
        if self._trunk_name != "features":
            self._split("features", features)

    def _split(self, wish: str, token: str) -> None:
        """Move all that a value needs into a method, unless other statements need a part of it."""
        for method in list(self.methods.values())[::-1]:
            if moved := needed_for(method.statements, [token]):
                rest = [s for s in needed_for(method.statements, method.results) if s not in moved]
                needed = {*method.results, *(x for s in rest for x in reads(s))} - {token}
                if needed.isdisjoint(x for s in moved for x in s.targets):
                    name = self.folding.attribute_names.claim(wish)
                    inputs = [x for x in method.inputs if any(x in reads(s) for s in moved)]
                    self.exposed[wish] = name
                    self.methods[name] = _Method(inputs, moved, [token])
                    call = Statement((token,), f"{OWNER}.{name}({', '.join(inputs)})")
                    method.statements = [call, *rest]
                return

    def _name_trunk(self) -> str | None:
        """None if it is all of `forward`, or nothing."""
        deploy, tail = self.deploy, self._tails[-1]
        is_forward = sorted(self._gives) == sorted(deploy.results) and self._takes == deploy.inputs
        if len(self._tails) == 1 or not self._trunk or (is_forward and not tail):
            self._gives = deploy.results
            return None
        are_logits = tail and all(s.expression.startswith(_READING_LOGITS) for s in tail)
        return self.folding.attribute_names.claim("logits" if are_logits else "features")

    def statements(self, routine: Routine) -> list[Statement]:
        """Those of a net, with a call for the common ones."""
        if not self._trunk:
            return routine.statements
        if routine is self.deploy and not self._trunk_name:
            return self._trunk
        function = f"{OWNER}.{self._trunk_name}" if self._trunk_name else OWNER
        shared = Statement(tuple(self._gives), f"{function}({', '.join(self._takes)})")
        return [shared, *self._tails[self.code.routines.index(routine)]]

    def source(self) -> str:
        pinning, classes = list(self._pinning()), list(self.folding.classes)
        start = ["super().__init__()", *self._construction()]
        start += ["self.train()"] if pinning else []
        parameters = f"self, classes: int = {self.classes}" if self.classes else "self"
        lines = [f"def __init__({parameters}) -> None:", *indented(start)]
        outputs = self._class_names.claim("Outputs") if len(self.deploy.results) > 1 else ""
        if outputs:
            fields = [f"{name}: Tensor" for name in self.output_names()]
            classes.append("\n".join([f"class {outputs}(NamedTuple):", *indented(fields)]))
        for name, method in self.methods.items():
            body = Body(self.code, method.inputs, method.statements, method.results, "self")
            lines += body.method(name, outputs if name == "forward" else "")
        if pinning:
            lines += [
                "",
                'def train(self, mode: bool = True) -> "Net":',
                '    """The net\'s definition holds some layers in one mode."""',
                *indented(["super().train(mode)", *pinning, "return self"]),
            ]
        classes.append("\n".join(["class Net(nn.Module):", *indented(lines)]))
        about = f"{self.title}, ported from Caffe."
        ending = "\n\n\n".join(classes)
        # train.py calls the same copies.
        calls = [x.expression for routine in self.code.routines for x in routine.statements]
        text = LIBRARY.write(about, ending, callers="\n".join([ending, *calls]))
        return with_plugins(text, self._plugins) if self._plugins else text

    def output_names(self) -> list[str]:
        names, taken = Names(), [*dir(tuple), "Tensor"]
        return [names.claim(identifier(x, "blob", taken)) for x in self.deploy.plan.outputs]

    def _construction(self) -> Iterator[str]:
        """A module whose weights are all another's is that module; single weights are tied."""
        twins: dict[object, Module] = {}
        holders: dict[int, tuple[Module, Slot | None]] = {}
        for module in self.code.modules.values():
            if module in self.folding.constructions:
                yield self.folding.constructions[module]
            if module in self.folding.paths:
                continue
            if self.classes and self.head and module is self.head.module:
                op = self.head.op
                general = Op(op.target, op.args[0], Source("classes"), *op.args[2:], **op.kwargs)
                yield f"self.{module.name} = {source_of(general)}"
                continue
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
                    yield f"self.{attribute(members[0].path)}.{action}"
                elif members == everyone:
                    yield "for module in self.modules():"
                    yield f"    if isinstance(module, {kind}):"
                    yield f"        module.{action}"
                else:
                    paths = ", ".join(f"self.{attribute(m.path)}" for m in members)
                    yield f"for module in ({paths}):"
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
