"""Folding the runs of layers that a net repeats into classes, as torchvision writes them.

The keys of users' stored weights follow from these rules, so a change to them needs a migration.
"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from os.path import commonprefix

from torch import nn

from caffelike.export.port.code import Code, Module, Statement
from caffelike.export.port.functions import MODULE, OWNER, VALUE, Body, reads
from caffelike.export.port.syntax import Source, argument, call, identifier, indented, source_of
from caffelike.layers.op import Op
from caffelike.names import Names

_MOST_STATEMENTS = 80
# The lines of a class beside those of its layers, and the lines that each use of it takes.
_CLASS_LINES, _USE_LINES = 7, 2
_LEAST_HEADS = 4
_CALL = re.compile(r"(?P<module>_m\d+)\((?P<input>_v\d+)(?P<rest>(, _v\d+)*)\)")
_JOIN = re.compile(r"torch\.cat\(\[[\w, ]+\].*\)")
_ACTIVATION = re.compile(r"(F|torch)\.(\w*elu6?|silu|sigmoid|tanh)\(")
_SHORT_NAMES = {"Conv": "conv", "BatchNorm": "bn", "Pool": "pool", "Linear": "fc"}
_PLAIN = (int, float, tuple, type(None))


@dataclass(eq=False)
class _Run:
    """Consecutive statements that take one value and give one."""

    places: range
    input: str
    # Whether nothing else reads its input, as with a whole residual block and not its branch.
    is_whole: bool
    modules: list[Module]
    constructor: str = ""
    # Its modules' names within its class.
    names: list[str] = field(default_factory=list)
    # A single module's further arguments, such as the image of a PriorBox.
    rest: str = ""


class Folding:
    """Has the `statements` with calls in place of the runs, and the `classes` that they call.

    The values and modules in `kept` are needed elsewhere, so no class hides them.
    """

    def __init__(
        self, code: Code, statements: Sequence[Statement], kept: Collection[str], names: Names
    ) -> None:
        self._code, self._flat, self._kept = code, statements, kept
        self._uses = Counter([*(token for s in statements for token in reads(s)), *kept])
        self._forms = self._forms_of(statements)
        self.classes: list[str] = []
        # The line that builds a block or a container of them, by its first module.
        self.constructions: dict[Module, str] = {}
        self.paths: dict[Module, str] = {}
        runs = []
        for group in sorted(self._repeats(), key=lambda group: group[0].places.start):
            self.classes.append("\n".join(self._class(group, names)))
            runs += group
        lists = dict(self._lists(runs))
        listed = [run for branches in lists.values() for run in branches]
        folded = {module for run in (*runs, *listed) for module in run.modules}
        others = [module.name for module in code.modules.values() if module not in folded]
        # Keys that begin with `layers.` would be taken for those of caffelike's own Net.
        self.attribute_names = Names([*dir(nn.Module()), "layers", *others])
        lines = [[statement] for statement in statements]
        for at in (at for run in (*runs, *listed) for at in run.places):
            lines[at] = []
        for chain in self._chains([run for run in runs if run not in listed]):
            end, name = chain[-1].places[-1], self._hold(chain, _title(chain), "nn.Sequential({})")
            lines[end] = [Statement(statements[end].targets, f"{OWNER}.{name}({chain[0].input})")]
        for at, branches in lists.items():
            lines[at] = self._joining(statements[at], branches)
        self.statements = list(dict.fromkeys(x for own in lines for x in own))

    def _repeats(self) -> Iterator[list[_Run]]:
        """Groups of like runs. The one that repeats the most lines is taken first."""
        groups = defaultdict(list)
        for form, run in self._runs():
            groups[form].append(run)
        candidates, taken = list(groups.values()), set[int]()
        while candidates := [runs for runs in candidates if self._worth(_apart(runs, taken))]:
            best = max((_apart(runs, taken) for runs in candidates), key=self._worth)
            taken.update(at for run in best for at in run.places)
            yield best

    def _worth(self, runs: list[_Run]) -> float:
        """0 if a class would not make the file shorter."""
        if len(runs) < 2:
            return 0
        lines = len(runs[0].modules) + sum(not self._continues(at) for at in runs[0].places)
        if len(runs) * (lines - _USE_LINES) <= lines + _CLASS_LINES:
            return 0
        return lines * (sum(1 if run.is_whole else 0.5 for run in runs) - 0.9)

    def _continues(self, at: int) -> bool:
        """Whether it is a normalisation or an activation that belongs to the layer before it."""
        if not 0 < at < len(self._flat):
            return False
        before, own = self._flat[at - 1 : at + 1]
        if reads(own) != list(before.targets) or self._uses[before.targets[0]] > 1:
            return False
        tokens = MODULE.findall(own.expression)
        if modules := [self._code.modules[token] for token in tokens]:
            return modules[0].has_statistics or modules[0].step.is_in_place(0)
        return bool(_ACTIVATION.match(own.expression))

    def _runs(self) -> Iterator[tuple[object, _Run]]:
        """Each with a form, which is the same for runs that one class can stand for."""
        flat, forms = self._flat, self._forms
        read, continues = list(map(reads, flat)), list(map(self._continues, range(len(flat) + 1)))
        for start in (at for at in range(len(flat)) if read[at] and not continues[at]):
            first = read[start][0]
            numbers, unread = {first: 0}, {first: self._uses[first]}
            form, modules = list[object](), list[Module]()
            for at in range(start, min(start + _MOST_STATEMENTS, len(flat))):
                if not (forms[at] and numbers.keys() >= set(read[at])):
                    break
                form.append((forms[at], *(numbers[token] for token in read[at])))
                modules += map(self._code.modules.__getitem__, MODULE.findall(flat[at].expression))
                for token in read[at]:
                    unread[token] -= 1
                for token in flat[at].targets:
                    numbers[token], unread[token] = len(numbers), self._uses[token]
                given = [token for token, count in unread.items() if count and token != first]
                is_closed = given == [*flat[at].targets] and len(given) == 1
                if is_closed and not continues[at + 1] and any(x.slots for x in modules):
                    run = _Run(range(start, at + 1), first, not unread[first], list(modules))
                    yield tuple(form), run

    def _forms_of(self, statements: Sequence[Statement]) -> list[str | None]:
        """Each statement without its names and sizes, or None if it cannot move into a class."""
        code = self._code
        everywhere = {statement for routine in code.routines for statement in routine.statements}
        calls = Counter(token for s in everywhere for token in MODULE.findall(s.expression))
        holders = Counter(id(x) for module in code.modules.values() for x in module.parameters)

        def form(statement: Statement) -> str | None:
            parts: list[object] = [len(statement.targets)]
            for token in MODULE.findall(statement.expression):
                module = code.modules[token]
                is_shared = calls[token] > 1 or any(holders[id(x)] > 1 for x in module.parameters)
                if not module.op or is_shared or token in self._kept:
                    return None
                fixed = {k: isinstance(v, _PLAIN) or v for k, v in _arguments(module.op).items()}
                # The kernel's size, and whether it is depthwise.
                kernels = [(x.shape[2:], x.shape[1:2] == (1,)) for x in module.slots]
                parts += [module.op.target, fixed, kernels, module.afterwards]
            return MODULE.sub("", VALUE.sub("", statement.expression)) + repr(parts)

        return list(map(form, statements))

    def _class(self, runs: list[_Run], class_names: Names) -> Iterator[str]:
        """Arguments that differ between the runs become parameters."""
        statements = self._flat[runs[0].places.start : runs[0].places.stop]
        text = " ".join(statement.expression for statement in statements)
        kind = "Residual" if " + " in text else "Concat" if "torch.cat" in text else ""
        name = class_names.claim(f"{kind}Block").replace("_", "")
        names = _inner_names(runs[0].modules)
        ops = [[module.op for module in run.modules if module.op] for run in runs]
        # For each argument of each module, its value in each run.
        columns = {
            (at, key): tuple(_arguments(own[at])[key] for own in ops)
            for at, op in enumerate(ops[0])
            for key, value in _arguments(op).items()
            if isinstance(value, _PLAIN)
        }
        firsts = {column: place for place, column in reversed(columns.items())}
        places = [p for p, c in columns.items() if len(set(c)) > 1 and firsts[c] == p]
        counts = Counter(key for _, key in places)
        parameters = {
            columns[at, key]: Source(key if counts[key] == 1 else f"{names[at]}_{key}")
            for at, key in places
        }
        # Options follow the sizes, and have their commonest value as the default.
        options = [columns[at, key] for at, key in places if key in ops[0][at].kwargs]
        defaults = {column: Counter(column).most_common(1)[0][0] for column in options}
        sizes = [column for column in parameters if column not in defaults]
        for at, run in enumerate(runs):
            named = {
                str(parameters[c]): (argument(c[at]), argument(v)) for c, v in defaults.items()
            }
            run.constructor, run.names = (
                call(name, *(argument(c[at]) for c in sizes), **named),
                names,
            )
        declared = [f"{parameters[c]}: {_type(c)}" for c in sizes]
        declared += [f"{parameters[c]}: {_type(c)} = {argument(v)}" for c, v in defaults.items()]
        lines = ["super().__init__()"]
        for at, (op, module) in enumerate(zip(ops[0], runs[0].modules, strict=True)):
            given = {
                k: parameters.get(columns.get((at, k), ()), v) for k, v in _arguments(op).items()
            }
            keywords = {key: given.pop(key) for key in op.kwargs}
            general = source_of(Op(op.target, *given.values(), **keywords))
            lines += [f"self.{names[at]} = {general}"]
            lines += [line.format(f"self.{names[at]}") for line in module.afterwards]
        yield f"class {name}(nn.Module):"
        yield f"    def __init__({', '.join(['self', *declared])}) -> None:"
        yield from indented(indented(lines))
        yield from indented(self._forward(runs[0], statements))

    def _forward(self, run: _Run, statements: Sequence[Statement]) -> list[str]:
        """Values are named after the modules that give them, and not after one run's blobs."""
        code, inner = self._code, dict(zip(run.modules, run.names, strict=True))
        tokens = {run.input: code.new_token("inputs")}
        renamed, name = list[Statement](), "inputs"
        for at, statement in zip(run.places, statements, strict=True):
            own = [inner[code.modules[token]] for token in MODULE.findall(statement.expression)]
            name = name if self._continues(at) else own[0] if own else f"y{len(renamed)}"
            tokens.update({token: code.new_token(name) for token in statement.targets})
            text = MODULE.sub(
                lambda m: f"{OWNER}.{inner[code.modules[m[0]]]}", statement.expression
            )
            text = VALUE.sub(lambda match: tokens[match[0]], text)
            renamed.append(Statement(tuple(map(tokens.__getitem__, statement.targets)), text))
        return Body(code, [tokens[run.input]], renamed, renamed[-1].targets, "self").method(
            "forward"
        )

    def _chains(self, runs: list[_Run]) -> list[list[_Run]]:
        """A run that alone reads the one before it shares an nn.Sequential with it."""
        chains: list[list[_Run]] = []
        for run in sorted(runs, key=lambda run: run.places.start):
            start = run.places.start
            follows = chains and chains[-1][-1].places.stop == start
            if follows and run.is_whole and self._flat[start - 1].targets == (run.input,):
                chains[-1].append(run)
            else:
                chains.append([run])
        return chains

    def _lists(self, runs: list[_Run]) -> Iterator[tuple[int, list[_Run]]]:
        """The places of Concats that join like heads, each on a map of its own, as SSD's do."""
        branches = {self._flat[run.places[-1]].targets: run for run in runs}
        for at, statement in enumerate(self._flat):
            if any(at in run.places for run in runs):
                continue
            if (called := _CALL.fullmatch(statement.expression)) and self._forms[at]:
                module = self._code.modules[called["module"]]
                run = _Run(range(at, at + 1), called["input"], False, [module], module.constructor)
                run.names, run.rest = [""], called["rest"]
                branches |= {} if module.afterwards else {statement.targets: run}
            elif _JOIN.fullmatch(statement.expression):
                tops = [(x,) for x in reads(statement) if self._uses[x] == 1]
                heads = [branches[top] for top in tops if top in branches]
                kinds = {(run.constructor.partition("(")[0], run.rest) for run in heads}
                maps = {run.input for run in heads if self._uses[run.input] > 1}
                if len(maps) == len(reads(statement)) >= _LEAST_HEADS and len(kinds) == 1:
                    yield at, heads

    def _joining(self, concat: Statement, heads: list[_Run]) -> list[Statement]:
        title = identifier(self._code.blob_names[concat.targets[0]], "heads", ())
        name = self._hold(heads, title, "nn.ModuleList([{}])")
        listing = f"[{', '.join(run.input for run in heads)}]"
        maps = self._code.token((listing,), "maps")
        results = f"[head({maps}[at]{heads[0].rest}) for at, head in enumerate({OWNER}.{name})]"
        joined = concat.expression.replace(f"[{', '.join(reads(concat))}]", results)
        return [Statement((maps,), listing), Statement(concat.targets, joined)]

    def _hold(self, runs: list[_Run], wish: str, container: str) -> str:
        """Give the runs a place in the net, and return its name. A single one has no container."""
        name, is_single = self.attribute_names.claim(wish), len(runs) == 1
        built = runs[0].constructor if is_single else container.format(", ".join(_listing(runs)))
        self.constructions[runs[0].modules[0]] = f"self.{name} = {built}"
        for at, run in enumerate(runs):
            prefix = name if is_single else f"{name}.{at}"
            for module, inner in zip(run.modules, run.names, strict=True):
                self.paths[module] = f"{prefix}.{inner}".rstrip(".")
        return name


def _apart(runs: list[_Run], taken: set[int]) -> list[_Run]:
    """From the first on, those that overlap neither each other nor what is taken."""
    kept: list[_Run] = []
    for run in runs:
        if (not kept or kept[-1].places.stop <= run.places.start) and taken.isdisjoint(run.places):
            kept.append(run)
    return kept


def _arguments(op: Op) -> dict[str, object]:
    names = inspect.signature(op.target).parameters if op.args else ()
    return dict(zip(names, op.args, strict=False)) | op.kwargs


def _type(values: tuple[object, ...]) -> str:
    return " | ".join(sorted({"None" if x is None else type(x).__name__ for x in values}))


def _inner_names(modules: list[Module]) -> list[str]:
    """Such as conv1, bn1 and conv2."""
    classes = [module.constructor.partition("(")[0].removeprefix("nn.") for module in modules]
    kinds = [next((v for k, v in _SHORT_NAMES.items() if k in x), x.lower()) for x in classes]
    return [f"{kind}{kinds[: at + 1].count(kind)}" for at, kind in enumerate(kinds)]


def _stem(run: _Run) -> str:
    """The words with which its layers' names all begin, or else the first layer's name."""
    names = [module.name for module in run.modules if module.slots]
    layers = [x.name for x in run.modules if x.slots and len(x.slots[0].shape) > 1] or names
    columns = zip(*(name.split("_") for name in layers), strict=False)
    common = "_".join(words[0] for words in takewhile(lambda x: len(set(x)) == 1, columns))
    return identifier(common or layers[0], "layer", ())


def _title(chain: list[_Run]) -> str:
    """Such as inception_a1_to_a10: the words with which both ends begin are said once."""
    first, last = _stem(chain[0]), _stem(chain[-1])
    if first == last:
        return f"{first}_blocks" if len(chain) > 1 else first
    shared = commonprefix([first, last])  # noqa: RUF071 (no paths)
    return f"{first}_to_{last[shared.rfind('_') + 1 :]}"


def _listing(runs: list[_Run]) -> Iterator[str]:
    for constructor, same in groupby(run.constructor for run in runs):
        count = len(list(same))
        yield from (
            [f"*[{constructor} for _ in range({count})]"] if count > 2 else [constructor] * count
        )
