"""Writes the driver: the function, with each run of statements behind a try at replaying it.

For the run `y = f(x)` that is, in short:

    variables = {"x": x}
    def body(x): y = f(x); return {"y": y}
    if pieces[0].run(body, variables): y = variables["y"]
    else: y = f(x)

So a piece that is neither replayed nor recorded runs in the function's own frame.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType

from graphtap.frames.watch import PIECE_PARAMETER
from graphtap.replay.resume.source import Definition
from graphtap.replay.resume.splitting import Cuts, Run, can_split, split
from graphtap.replay.resume.variables import Scope, assigned, live_in

PIECES = "_graphtap_pieces"  # the driver's keyword argument
_BODY, _RESULT = "_graphtap_body", "_graphtap_result"

_PIECE = f"""
def {_BODY}({{parameters}}):
    {{declarations}}
    {{unbind}}
    STATEMENTS
    _graphtap_live, _graphtap_dead = {{{{}}}}, _graphtap_unread()
    {{collect}}
    return _graphtap_live, _graphtap_dead
"""
_ATTEMPT = f"""
_graphtap_variables = {{{{}}}}
{{collect}}
PIECE
try:
    _graphtap_has_run = {PIECES}[{{index}}].run({_BODY}, _graphtap_variables)
except:
    {PIECES}[{{index}}].recover(_graphtap_variables)
    raise
finally:
    {{restore}}
if not _graphtap_has_run:
    STATEMENTS
else:
    {{leave}}
"""
# The monitor has to see that an error would meet a handler.
_OPEN_BLOCK = """
try:
    STATEMENTS
except:
    raise
"""
_COLLECT = """
try: {into}["{name}"] = {name}
except: pass
"""


@dataclass(frozen=True)
class Interface:
    """How a piece and the driver hand each other variables."""

    statements: tuple[ast.stmt, ...]
    inputs: list[str]
    outputs: list[str]
    cells: list[str]  # that it reads
    others: list[str]  # which it does not use. A callee may look for them, as pandas' `query` does


def write_driver(definition: Definition, cuts: Cuts) -> tuple[CodeType, list[Interface]] | None:
    scope = Scope.of(definition.tree, definition.code)
    if not can_split(definition.tree, scope):
        return None
    interfaces: list[Interface] = []

    def rewrite(run: Run) -> list[ast.stmt]:
        interfaces.append(_interface(run, scope))
        return _attempt(run, interfaces[-1], scope, len(interfaces) - 1)

    function = copy.copy(definition.tree)
    # Variables are freed in the order in which the compiler first meets them.
    in_order = _filled(f"if False: [{', '.join(scope.passed)}]", function)
    function.body = in_order + split(definition.tree, scope, cuts, rewrite)
    function.args = arguments = copy.copy(function.args)
    arguments.kwonlyargs = [*arguments.kwonlyargs, ast.copy_location(ast.arg(PIECES), function)]
    arguments.kw_defaults = [*arguments.kw_defaults, None]
    code = definition.compile(function) if interfaces else None
    if code is None or code.co_freevars != definition.code.co_freevars:
        return None
    return _disguised(code, definition.code), interfaces


def _interface(run: Run, scope: Scope) -> Interface:
    needed, changed = live_in(run.statements), assigned(*run.statements)
    if "super" in needed:  # it reads the first argument
        needed.update(scope.parameters[:1])
    outputs = [name for name in scope.passed if name in changed]
    unused = run.surroundings.assigned_before - needed - changed
    return Interface(
        run.statements,
        inputs=[name for name in scope.passed if name in needed],
        outputs=[*outputs, _RESULT] if isinstance(run.statements[-1], ast.Return) else outputs,
        cells=sorted(needed & scope.shared),
        others=[name for name in scope.passed if name in unused],
    )


def _attempt(run: Run, interface: Interface, scope: Scope, index: int) -> list[ast.stmt]:
    replaced = [name for name in interface.outputs if name in run.surroundings.assigned_before]
    given = dict.fromkeys([*interface.inputs, *interface.cells, *interface.others, *replaced])
    text = _format(
        _ATTEMPT,
        index=[str(index)],
        collect=[_COLLECT.format(into="_graphtap_variables", name=name) for name in given],
        restore=[
            f'if "{name}" in _graphtap_variables: {name} = _graphtap_variables.pop("{name}")'
            for name in interface.outputs
        ],
        leave=[f"return {_RESULT}"] if _RESULT in interface.outputs else [],
    )
    piece = _piece(run, interface, scope)
    return _filled(text, run.statements[0], PIECE=piece, STATEMENTS=run.statements)


def _piece(run: Run, interface: Interface, scope: Scope) -> list[ast.stmt]:
    first = run.statements[0]
    live = run.surroundings.read_after | {_RESULT}
    parameters = [*interface.inputs, "_graphtap_unread", PIECE_PARAMETER, *interface.others]
    text = _format(
        _PIECE,
        parameters=[", ".join(parameters)],
        declarations=[f"global {name}" for name in sorted(scope.globals)]
        + [f"nonlocal {name}" for name in sorted(scope.shared - {"__class__"})],
        unbind=[f'if "{name}" in {PIECE_PARAMETER}: del {name}' for name in interface.inputs],
        collect=[
            _COLLECT.format(into="_graphtap_live" if name in live else "_graphtap_dead", name=name)
            for name in interface.outputs
        ],
    )
    statements = [*run.statements[:-1], _without_return(run.statements[-1])]
    if run.surroundings.sees_errors:
        statements = _filled(_OPEN_BLOCK, first, STATEMENTS=statements)
    return _filled(text, first, STATEMENTS=statements)


def _without_return(statement: ast.stmt) -> ast.stmt:
    if not isinstance(statement, ast.Return):
        return statement
    (assignment,) = _filled(f"{_RESULT} = None", statement)
    assert isinstance(assignment, ast.Assign)
    assignment.value = statement.value or assignment.value
    return assignment


def _format(template: str, **fields: Iterable[str]) -> str:
    """A field that has a line to itself takes any number of lines, indented as it is."""
    lines = []
    for line in template.splitlines():
        name = line.strip()[1:-1]
        if line.strip() == f"{{{name}}}" and name in fields:
            indent = line[: line.index("{")]
            lines += [indent + part for part in "\n".join(fields[name]).splitlines() or ["pass"]]
        else:
            lines.append(line.format(**{key: "".join(parts) for key, parts in fields.items()}))
    return "\n".join(lines)


def _filled(text: str, place: ast.stmt, **blocks: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements of `text`, as if written at `place`, with each block in place of its name."""
    module = ast.parse(text)
    for node in list(ast.walk(module)):
        ast.copy_location(node, place)
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [part for statement in body for part in _expanded(statement, blocks)]
    return module.body


def _expanded(statement: ast.stmt, blocks: dict[str, Sequence[ast.stmt]]) -> Sequence[ast.stmt]:
    match statement:
        case ast.Expr(ast.Name(name)):
            return blocks[name]
    return [statement]


def _disguised(code: CodeType, original: CodeType) -> CodeType:
    """Tracebacks and log records name the function itself, and its closures keep their own code."""
    closures = {part: part for part in original.co_consts if isinstance(part, CodeType)}

    def disguised(code: CodeType) -> CodeType:
        constants = [
            (closures.get(part) or disguised(part)) if isinstance(part, CodeType) else part
            for part in code.co_consts
        ]
        return code.replace(
            co_consts=tuple(constants),
            co_filename=original.co_filename,
            co_name=original.co_name if code.co_name == _BODY else code.co_name,
            co_qualname=code.co_qualname.replace(f".<locals>.{_BODY}", ""),
        )

    return disguised(code)
