"""Statements laid out as a function's body, the way that a person would write it."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from caffelike.export.plan import leading_to
from caffelike.export.port.code import Code, Statement, attribute
from caffelike.export.port.library import LIBRARY
from caffelike.export.port.syntax import identifier, indented
from caffelike.names import Names

# Stands for the net, which is `self` in its own methods.
OWNER = "_owner"
_TOKEN = re.compile(r"(?<![\w.])_(?:[vm]\d+|owner)\b")
VALUE = re.compile(r"(?<![\w.])_v\d+\b")
MODULE = re.compile(r"(?<![\w.])_m\d+\b")
_OWN_NAMES = "x l at head self net load_tensor"
# After so many lines, a blank one comes where the net branches.
_PARAGRAPH = 8
_METHOD_INDENT = 8
_USUAL_NAME = 8
_LONGEST_NESTING = 88


def reads(statement: Statement) -> list[str]:
    return VALUE.findall(statement.expression)


def needed_for(statements: Sequence[Statement], results: Sequence[str]) -> list[Statement]:
    return leading_to(statements, results, reads, lambda statement: statement.targets)


def spelled(code: Code, text: str, owner: str, variables: Mapping[str, str]) -> str:
    """With names for the tokens."""

    def name(match: re.Match[str]) -> str:
        if module := code.modules.get(match[0]):
            return f"{owner}.{attribute(module.path)}"
        return owner if match[0] == OWNER else variables.get(match[0], match[0])

    return _TOKEN.sub(name, text)


class Body:
    """Has the `parameters`, the `lines` up to the return, and the `results` to return.

    In a method, a value that only the next line reads is called x; others are named after blobs.
    """

    def __init__(
        self,
        code: Code,
        inputs: Sequence[str],
        statements: Sequence[Statement],
        results: Sequence[str],
        owner: str,
    ) -> None:
        self._code, self._owner = code, owner
        self._reserved = {*LIBRARY.names, *dir(builtins), *_OWN_NAMES.split()}
        self._names = Names(self._reserved)
        statements = needed_for(statements, results)
        self._uses = Counter([*(token for s in statements for token in reads(s)), *results])
        self._variables: dict[str, str] = {}
        # For each name in use, the token that holds it.
        self._holders: dict[str, str] = {}
        self._by_blob: dict[str, str] = {}
        self.parameters = [self._assign(token, chained=False) for token in inputs]
        statements = self._nested(statements)
        is_last = statements and statements[-1].targets == tuple(results)
        returned = owner == "self" and is_last and len(results) == 1
        self.lines = self._lay_out(statements, len(statements) - bool(returned))
        last = [statements[-1].expression] if returned else results
        self.results = [self._spell(text) for text in last]

    def method(self, name: str, result_class: str = "") -> list[str]:
        """Several results are a plain tuple, unless a class is named for them."""
        parameters = ", ".join(["self", *(f"{x}: Tensor" for x in self.parameters)])
        kind, returned = "Tensor", ", ".join(self.results)
        if result_class:
            kind, returned = result_class, f"{result_class}({returned})"
        elif len(self.results) > 1:
            kind = f"tuple[{', '.join(['Tensor'] * len(self.results))}]"
        lines = [*self.lines, f"return {returned}"]
        return ["", f"def {name}({parameters}) -> {kind}:", *indented(lines)]

    def _spell(self, text: str) -> str:
        return spelled(self._code, text, self._owner, self._variables)

    def _nested(self, statements: Sequence[Statement]) -> list[Statement]:
        """Layers that work in place, and a Tensor's methods, go on in one line while it fits."""
        done: list[Statement] = []
        for statement in statements:
            if done and self._continues(statement, done[-1]):
                nested = _substituted(statement.expression, done[-1])
                names = dict.fromkeys(reads(done[-1]), "x" * _USUAL_NAME)
                text = spelled(self._code, f"x = {nested}", self._owner, names)
                if _METHOD_INDENT + len(text) <= _LONGEST_NESTING and nested.count("(") <= 4:
                    done[-1] = Statement(statement.targets, nested)
                    continue
            done.append(statement)
        return done

    def _continues(self, statement: Statement, before: Statement) -> bool:
        tokens, names = [*before.targets, *statement.targets], self._code.blob_names
        method = f"{tokens[0]}."
        return (
            len(tokens) == 2
            and (names[tokens[0]] == names[tokens[1]] or statement.expression.startswith(method))
            and self._uses[tokens[0]] == 1
            and tokens[0] in reads(statement)
        )

    def _lay_out(self, statements: Sequence[Statement], count: int) -> list[str]:
        lines = []
        for at, statement in enumerate(statements[:count]):
            expression = self._spell(statement.expression)
            self._uses.subtract(reads(statement))
            following = [token for after in statements[at + 1 : at + 2] for token in reads(after)]
            first, *others = statement.targets
            chained = not others and self._uses[first] == following.count(first)
            targets = [
                self._assign(token, chained and self._owner == "self") if self._uses[token] else "_"
                for token in statement.targets
            ]
            lines.append(f"{', '.join(targets)} = {expression}")
            branches = self._uses[first] > max(1, following.count(first))
            if branches and len(lines) >= _PARAGRAPH and all(lines[-_PARAGRAPH:]):
                lines.append("")
        return lines

    def _assign(self, token: str, chained: bool) -> str:
        blob = self._code.blob_names[token]
        name = "x" if chained else self._by_blob.get(blob)
        if name is None or self._uses[self._holders.get(name, "")]:
            wish = identifier(blob, "blob", ()).lower()
            name = self._by_blob[blob] = self._names.claim(identifier(wish, "blob", self._reserved))
        self._variables[token], self._holders[name] = name, token
        return name


def _substituted(expression: str, inner: Statement) -> str:
    """A sum or product gets brackets, unless it is a whole argument."""
    token, text = inner.targets[0], inner.expression
    is_argument = re.search(rf"([(\[]|, ){token}[,)\]]", expression)
    if not is_argument and isinstance(ast.parse(text, mode="eval").body, ast.BinOp):
        text = f"({text})"
    return re.sub(rf"\b{token}\b", lambda _: text, expression)
