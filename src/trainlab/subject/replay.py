"""Rebuild a `step` from the source of a loop that failed.

Only the statements that the failing one needs are kept, so that logging, saving and scheduling
do not run again. They keep their file and line numbers, and run on a copy of the variables.
"""

import ast
import copy
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from trainlab.source import is_users
from trainlab.subject.fields import fields_of
from trainlab.subject.given import is_dataset

_ROW = "_row"
_BLOCKS = ("body", "orelse")
_PASS_THROUGH = ("tqdm", "track", "iter", "islice", "cycle")
_MODES = re.compile(r"autocast|no_grad|inference_mode|set_grad_enabled")
# A rehearsal cannot take these back.
_LASTING = re.compile(r"^(next|open|input|log|get_ipython)$|save|push|upload|write|dump|remove")


class Replay(NamedTuple):
    data: Any
    variable: str | None  # the user's expression for `data`; None if it is the batch that failed
    step: Callable[[Any], None] | None
    trains: bool | None = None  # None if the source does not say


class Scene:
    """The statement at which one of the user's frames stopped, and the variables there."""

    def __init__(self, frame: FrameType, line: int, caller: FrameType | None) -> None:
        self._code = _with_source(frame, caller)
        self.variables: dict[str, Any] = {**frame.f_globals, **frame.f_locals}
        try:
            tree = ast.parse("".join(linecache.getlines(self._code.co_filename)))
        except SyntaxError:
            tree = ast.Module([], [])
        self._path = list(_statements_around(tree, line))
        functions = [at for at, x in enumerate(self._path) if isinstance(x, ast.FunctionDef)]
        scope: Any = self._path[functions[-1]] if functions else tree
        self._block: list[ast.stmt] = scope.body
        del self._path[: functions[-1] + 1 if functions else 0]

    def reads_tensors(self) -> bool:
        read = (self.variables.get(name) for name in _names(self._path[-1:]))
        return any(isinstance(x, torch.nn.Module) or _tensors(x) for x in read)

    def in_training_loop(self) -> bool:
        loops = (x for x in self._path if isinstance(x, ast.For | ast.While))
        return any(_calls(loop, "backward") or self._data_of(loop) for loop in loops)

    def whole_loop(self) -> Replay | None:
        """The innermost loop over data, as that data and one turn of the loop."""
        for loop in reversed(self._path):
            if isinstance(loop, ast.For) and (found := self._data_of(loop)):
                data, variable, target = found
                seeds = [x for x in _simple(loop.body) if _calls(x, "backward")]
                seeds += [x for x in self._path[-1:] if x is not loop]
                body = self._needed(loop.body, seeds, lambda name: True)
                outside = self._path[: self._path.index(loop)]
                step = self._function([target], body, outside)
                return Replay(data, variable, step, _trains(loop, outside))
        return None

    def last_batch(self) -> Replay | None:
        """The failing statement on the tensors that it had, from the model's call onwards."""

        def computed(name: str) -> bool:
            return any(tensor.grad_fn for tensor in _tensors(self.variables.get(name)))

        loops = [x for x in self._path[:-1] if isinstance(x, ast.For | ast.While)]
        body = self._needed(loops[-1].body if loops else self._block, self._path[-1:], computed)
        given = {
            name: self.variables[name]
            for name in _names(body)
            if not computed(name) and _tensors(self.variables.get(name))
        }
        if not given:
            return None
        row: Any = given
        bindings = [f"{name} = {_ROW}[{name!r}]" for name in given]
        if len(given) == 1 and isinstance(only := next(iter(given.values())), Mapping):
            row, bindings = only, [f"{next(iter(given))} = {_ROW}"]
        outside = self._path[: self._path.index(loops[-1])] if loops else []
        step = self._function([], [*ast.parse("\n".join(bindings)).body, *body], outside)
        return step and Replay([row], None, step)

    def _data_of(self, loop: ast.stmt) -> tuple[Any, str, ast.expr] | None:
        """What a loop reads, the expression for it, and the target that takes each batch."""
        if not isinstance(loop, ast.For):
            return None
        source, target = loop.iter, loop.target
        while isinstance(source, ast.Call) and source.args:
            if _called(source) == "enumerate" and isinstance(target, ast.Tuple):
                target = target.elts[-1]
            elif _called(source) not in _PASS_THROUGH:
                break
            source = source.args[0]
        calls = [_called(node) for node in ast.walk(source) if isinstance(node, ast.Call)]
        if not set(calls) <= {DataLoader.__name__}:
            return None
        variable = ast.unparse(source)
        try:
            data = eval(variable, dict(self.variables))
        except Exception:  # noqa: BLE001  The loop has rebound its own source.
            return None
        if hasattr(data, "format_meter"):  # a progress bar
            data, variable = data.iterable, f"{variable}.iterable"
        return (data, variable, target) if _gives_batches(data) else None

    def _needed(
        self, block: list[ast.stmt], seeds: Sequence[ast.stmt], follow: Callable[[str], bool]
    ) -> list[ast.stmt]:
        """The seeds, and the earlier statements that make those variables of theirs to `follow`."""
        wanted: set[str] = set()

        def pruned(statements: list[ast.stmt]) -> list[ast.stmt]:
            kept: list[ast.stmt] = []
            for statement in reversed(statements):
                if isinstance(statement, ast.If | ast.With | ast.For | ast.Try):
                    bodies = {k: pruned(getattr(statement, k, [])) for k in reversed(_BLOCKS)}
                    if statement in seeds or any(bodies.values()):
                        kept[:0] = _with_bodies(statement, bodies)
                        wanted.update(filter(follow, _names(kept[:1])))
                elif statement in seeds or wanted & self._changed_by(statement):
                    kept.insert(0, statement)
                    wanted.update(filter(follow, _names([statement])))
            return kept

        return pruned(block)

    def _changed_by(self, statement: ast.stmt) -> set[str]:
        """The variables that it assigns to, and the batches that it calls a method of."""
        changed = set()
        for node in ast.walk(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                changed |= _root(node)
            elif isinstance(node, ast.Call) and _called(node) in ("pop", "update", "to"):
                changed |= {x for x in _root(node.func) if _tensors(self.variables.get(x))}
        return changed

    def _function(
        self, targets: list[ast.expr], body: list[ast.stmt], outside: Iterable[ast.stmt]
    ) -> Callable[[Any], None] | None:
        calls = (x for each in body for x in ast.walk(each) if isinstance(x, ast.Call))
        if not body or any(_lasts(call) for call in calls):
            return None
        for statement in outside:
            items = getattr(statement, "items", ())
            if modes := [x for x in items if _MODES.search(ast.unparse(x.context_expr))]:
                body = [ast.With(modes, body)]
        row = ast.Name(_ROW, ast.Load())
        body = [*(ast.copy_location(ast.Assign([x], row), x) for x in targets), *body]
        names = [name for name in _names(body) if name != _ROW]
        module = ast.parse(f"def step({_ROW}): global {', '.join(names)}")
        module.body[0].body += body  # type: ignore[attr-defined]
        namespace = {name: self.variables[name] for name in names if name in self.variables}
        try:
            code = compile(ast.fix_missing_locations(module), self._code.co_filename, "exec")
        except (SyntaxError, ValueError):  # such as an `await`
            return None
        inner = next(each for each in code.co_consts if isinstance(each, CodeType))
        return FunctionType(inner.replace(co_name=self._code.co_name), namespace)


def _with_source(frame: FrameType, caller: FrameType | None) -> CodeType:
    """`%%time` files its cell under no name, and keeps the text in a variable of its own."""
    code = frame.f_code
    cell = caller.f_locals.get("expr") if caller and code.co_filename.startswith("<timed") else None
    if not isinstance(cell, str):
        return code
    name = f"<timed {hash(cell):x}>"
    linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
    return code.replace(co_filename=name)


def _trains(loop: ast.For, outside: Sequence[ast.stmt]) -> bool | None:
    if _calls(loop, "backward"):
        return True
    blocks = (x for x in (*outside, *loop.body) if isinstance(x, ast.With))
    modes = (ast.unparse(item.context_expr) for block in blocks for item in block.items)
    return False if any(re.search("no_grad|inference_mode", mode) for mode in modes) else None


def _gives_batches(thing: Any) -> bool:
    """Unlike a list of settings, each turn of whose loop may be a whole run."""
    if isinstance(thing, Iterator | Mapping | torch.nn.Module):
        return False
    if isinstance(thing, list | tuple):
        return bool(thing and _tensors(thing[0]))
    return is_dataset(thing) or isinstance(thing, torch.Tensor) or is_users(type(thing))


def _statements_around(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The nested statements that hold a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _statements_around(child, line)
            return


def _simple(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    nodes = (node for statement in block for node in ast.walk(statement))
    return (node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body"))


def _with_bodies(statement: ast.stmt, bodies: Mapping[str, list[ast.stmt]]) -> list[ast.stmt]:
    if isinstance(statement, ast.Try):
        return [*bodies["body"], *bodies["orelse"]]
    pruned = copy.copy(statement)
    vars(pruned).update(bodies, body=bodies["body"] or [ast.Pass()])
    return [pruned]


def _names(statements: Iterable[ast.AST]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))


def _root(node: ast.AST) -> set[str]:
    """The variable at the start of `batch["labels"].data`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _calls(statement: ast.stmt, name: str) -> bool:
    return any(isinstance(x, ast.Call) and _called(x) == name for x in ast.walk(statement))


def _lasts(call: ast.Call) -> bool:
    name = _called(call)
    logarithm = name == "log" and (not call.args or _root(call.func) <= {"torch", "math", "np"})
    return bool(_LASTING.search(name)) and not logarithm


def _tensors(thing: object) -> list[torch.Tensor]:
    if not isinstance(thing, torch.Tensor | Mapping | tuple | list):
        return []
    return [part for part in fields_of(thing).values() if isinstance(part, torch.Tensor)]
