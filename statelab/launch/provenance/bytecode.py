"""What a function does, without its comments, docstring, line breaks or local names."""

import bisect
import dis
import functools
import re
from types import CodeType
from typing import Any, NamedTuple

from statelab.launch.workdir.store import digest


class Behaviour(NamedTuple):
    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]  # strings count too, since `getattr` may be given one
    imports: tuple[tuple[str, tuple[str, ...] | None, int], ...]  # module, names, leading dots


@functools.cache
def behaviour(code: CodeType) -> Behaviour:
    steps = [
        step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")
    ]
    offsets, numbers = [step.offset for step in steps], dict[str, int]()
    words: list[Any] = [code.co_argcount, code.co_kwonlyargcount]
    names, attributes, imports = set[str](), set[str](), list[Any]()
    for index, step in enumerate(steps):
        kind, value = step.opname, step.argval
        # Python fuses two such instructions only if they share a line.
        if moves := re.findall("(?:LOAD|STORE)_FAST", kind):
            for move, name in zip(moves, value if len(moves) > 1 else [value], strict=True):
                words.append((move, numbers.setdefault(name, len(numbers))))
            continue
        if isinstance(value, CodeType):
            inner = behaviour(value)
            value, imports = inner.digest, [*imports, *inner.imports]
            names, attributes = names | inner.globals, attributes | inner.attributes
        elif step.opcode in dis.hasjrel:
            value = bisect.bisect_left(offsets, value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(value)
        elif kind == "IMPORT_NAME":
            imports.append((value, steps[index - 1].argval, steps[index - 2].argval))
        elif kind == "STORE_NAME" and value in ("__firstlineno__", "__doc__"):
            words.pop()
        elif isinstance(value, str):
            attributes.add(value)
        words.append((kind, repr(value)))
    return Behaviour(digest(words), frozenset(names), frozenset(attributes), tuple(imports))
