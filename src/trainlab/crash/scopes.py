"""Read the source of one of the user's functions or cells, up to the place where it stopped."""

import ast
import contextlib
import dis
import inspect
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CHANGES_ITS_OWNER = re.compile(r"\w+_|append|pop|update")


class Condition(NamedTuple):
    test: ast.expr
    outcome: bool
    place: int  # among the scope's statements, where it is tested


class Statement(NamedTuple):
    """One that holds no others, or a whole loop."""

    node: ast.stmt
    conditions: tuple[Condition, ...] = ()
    contexts: tuple[ast.expr, ...] = ()  # of the `with` blocks around it


@dataclass(eq=False)
class Scope:
    code: CodeType  # its file name leads to the source
    variables: dict[str, Any]  # as they are now
    statements: list[Statement] = field(default_factory=list)  # in order, before `stopped_at`
    stopped_at: ast.expr | ast.stmt | None = None
    raises_by_hand: bool = False  # that place is a `raise` or an `assert`
    contexts: tuple[ast.expr, ...] = ()  # around that place
    loops: dict[ast.For | ast.While, int] = field(default_factory=dict)  # with where each begins
    caller: "Scope | None" = None

    def outward(self) -> Iterator["Scope"]:
        yield self
        if self.caller is not None:
            yield from self.caller.outward()


def of_frame(frame: FrameType, instruction: int, outer: FrameType | None) -> Scope:
    """If the source cannot be read, the scope has variables alone."""
    scope = Scope(_with_source(frame, outer), {**frame.f_globals, **frame.f_locals})
    positions = next(itertools.islice(frame.f_code.co_positions(), instruction // 2, None))
    first_line, last_line, first_column, last_column = (part or 0 for part in positions)
    path = _path_to(_parsed(scope.code), (last_line, last_column))
    if not path:
        return scope
    functions = [at for at, node in enumerate(path[:-1]) if isinstance(node, _FUNCTIONS)]
    path = path[functions[-1] if functions else 0 :]
    for parent, child in itertools.pairwise(path):
        blocks = (getattr(parent, name, None) for name in ("body", "orelse", "finalbody"))
        block = next((x for x in blocks if isinstance(x, list) and child in x), None)
        if block is None:
            continue
        if isinstance(parent, ast.With):
            scope.contexts += tuple(item.context_expr for item in parent.items)
        elif isinstance(parent, ast.For | ast.While):
            scope.loops[parent] = len(scope.statements)
        _flatten(block[: block.index(child)], scope.statements, (), scope.contexts)
    scope.raises_by_hand = dis.opname[frame.f_code.co_code[instruction]] == "RAISE_VARARGS"
    exact = (node for node in reversed(path) if _start(node) <= (first_line, first_column))
    scope.stopped_at = next((x for x in exact if isinstance(x, ast.expr | ast.stmt)), None)
    return scope


def of_function(function: FunctionType) -> Scope:
    """A function that is no longer running. Its statements include its `return`s."""
    code = function.__code__
    scope = Scope(code, dict(function.__globals__))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            scope.variables[name] = cell.cell_contents
    for name in (*code.co_varnames, *code.co_cellvars):
        scope.variables.pop(name, None)
    found = [x for x in ast.walk(_parsed(code)) if _defines(x, code)]
    if len(found) == 1 and not inspect.isgeneratorfunction(function):
        body = found[0].body  # type: ignore[attr-defined]
        body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
        _flatten(body, scope.statements, (), ())
    return scope


def of_loop(loop: ast.For, around: Scope) -> Scope:
    """One turn of a loop that has ended."""
    scope = Scope(around.code, around.variables)
    _flatten(loop.body, scope.statements, (), ())
    return scope


def names_in(*nodes: ast.AST | None) -> list[str]:
    parts = (part for node in nodes if node is not None for part in ast.walk(node))
    return list(dict.fromkeys(part.id for part in parts if isinstance(part, ast.Name)))


def assigned_in(node: ast.AST) -> set[str]:
    targets = (x for x in _outside_comprehensions(node) if isinstance(x, ast.Name))
    return {target.id for target in targets if isinstance(target.ctx, ast.Store)}


def changed_in(node: ast.AST) -> set[str]:
    """The variables that it changes in place, as `x[0] = 1`, `x.pop(key)` and `x.mul_(2)` do."""
    changed: list[ast.AST] = []
    for part in ast.walk(node):
        if isinstance(part, ast.Subscript) and not isinstance(part.ctx, ast.Load):
            changed.append(part)
        elif isinstance(part, ast.Call) and _CHANGES_ITS_OWNER.fullmatch(called_name(part)):
            changed.append(part.func)
    return {root.id for root in map(_root, changed) if isinstance(root, ast.Name)}


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def calls_in(node: ast.AST, name: str) -> list[ast.Call]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Call) and called_name(x) == name]


def _flatten(
    block: Sequence[ast.stmt],
    flat: list[Statement],
    conditions: tuple[Condition, ...],
    contexts: tuple[ast.expr, ...],
) -> None:
    for node in block:
        if isinstance(node, ast.If):
            place = len(flat)
            for outcome, branch in ((True, node.body), (False, node.orelse)):
                _flatten(
                    branch, flat, (*conditions, Condition(node.test, outcome, place)), contexts
                )
        elif isinstance(node, ast.With):
            _flatten(
                node.body, flat, conditions, (*contexts, *(x.context_expr for x in node.items))
            )
        elif isinstance(node, ast.Try):
            _flatten([*node.body, *node.orelse], flat, conditions, contexts)
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            flat.append(Statement(node, conditions, contexts))


def _path_to(node: ast.AST, end: tuple[int, int]) -> list[ast.AST]:
    """The nested nodes that hold this position, outermost first.

    An instruction is known by its end, since Python moves the start of a method's call.
    """
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "end_lineno"):  # such as the `for` of a comprehension
            if path := _path_to(child, end):
                return [node, *path]
        elif _start(child) < end <= (child.end_lineno, child.end_col_offset):  # type: ignore[attr-defined]
            return [node, *(_path_to(child, end) or [child])]
    return []


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return False
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return (getattr(node, "name", "<lambda>"), first) == (code.co_name, code.co_firstlineno)


def _outside_comprehensions(node: ast.AST) -> Iterable[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.comprehension):
            yield from _outside_comprehensions(child)


def _root(node: ast.AST) -> ast.AST:
    """The variable at the start of `batch["labels"].data`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def _parsed(code: CodeType) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return ast.Module([], [])


def _with_source(frame: FrameType, outer: FrameType | None) -> CodeType:
    """`%%time` files its cell under no name, and keeps the text in a variable of its own."""
    code = frame.f_code
    cell = outer.f_locals.get("expr") if outer and code.co_filename.startswith("<timed") else None
    if not isinstance(cell, str):
        return code
    name = f"<timed {hash(cell):x}>"
    linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
    return code.replace(co_filename=name)
