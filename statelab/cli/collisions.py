"""`statelab collisions`: how separable the keys of a user's text or Python files are."""

import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from statelab.launch.errors import InputError
from statelab.launch.terminal import note, print_table

PYTHON = (".py", ".pyi", ".pyw")
PATTERNS = ("*.py", "*.txt", "*.md", "*.rst")
# Separable shares by window, from arXiv:2607.14144, G.6: the Pile, and NumPy's and SciPy's sources.
PUBLISHED = {
    "entities": {1: 0.875, 8: 0.865},
    "numbers": {1: 0.507, 8: 0.468},
    "identifiers": {1: 0.562, 8: 0.546},
}


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--window",
    "windows",
    type=click.IntRange(1),
    multiple=True,
    default=(1, 8),
    show_default=True,
    help="How many files share a context. May be repeated.",
)
@click.option(
    "--glob",
    "patterns",
    multiple=True,
    default=PATTERNS,
    show_default=True,
    help="Which of a folder's files to read. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
def collisions(
    paths: Sequence[str], windows: Sequence[int], patterns: Sequence[str], as_json: bool
) -> None:
    """Measure how many keys in text or Python files have no near neighbour.

    Keys are capitalised names and long numbers in text, and defined names in Python.
    """
    from ssm_hybrid.separability import separability

    for pattern in patterns:
        if pattern.rpartition("/")[2] in ("", ".", ".."):
            raise InputError(f"--glob {pattern!r} names no files; give a pattern such as '*.log'")
    files = {file.resolve(): file for path in paths for file in _files(path, patterns)}
    keys, skipped = _keys(list(files.values()))
    results = [
        {
            "kind": kind,
            "window": window,
            "windows": found.windows,
            "keys": found.keys,
            "colliding": found.colliding,
            "separable": found.share,
            "separable_as_sampled": found.share_as_sampled,
            "published": published.get(window),
        }
        for kind, published in PUBLISHED.items()
        for window in sorted(set(windows))
        if (found := separability(keys[kind], window, numeric=kind == "numbers"))
    ]
    if not results:
        raise InputError("no window holds two keys of one kind, so there is nothing to compare")
    if as_json:
        content = {"files": len(files) - len(skipped), "skipped": skipped, "results": results}
        click.echo(json.dumps(content, indent=1))
        return
    shares = ("separable", "separable_as_sampled", "published")
    print_table(
        ["Kind", "Files a window", "Windows", "Keys", "Separable", "As sampled", "Published"],
        [
            (
                row["kind"],
                *(f"{row[count]:,}" for count in ("window", "windows", "keys")),
                *("" if row[share] is None else f"{row[share]:.1%}" for share in shares),
            )
            for row in results
        ],
    )
    note(
        f"Files read: {len(files) - len(skipped):,}. As sampled: the paper's count, which compares "
        "1,000 keys of a window at most. Published: the Pile's text, and NumPy's and SciPy's code."
    )


def _files(path: str, patterns: Sequence[str]) -> Iterator[Path]:
    root = Path(path).expanduser()
    if not path or not root.exists():
        raise InputError(f"{path!r} does not exist")
    if not root.is_dir():
        yield root
        return
    inside = sorted(file.relative_to(root) for file in root.rglob("*") if file.is_file())
    visible = (file for file in inside if not any(part.startswith(".") for part in file.parts))
    wanted = [Path("**", pattern.lower()) for pattern in patterns]  # at any depth
    chosen = [root / f for f in visible if any(map(Path(str(f).lower()).full_match, wanted))]
    if not chosen:
        raise InputError(f"{path} holds no {', '.join(patterns)} file; name others with --glob")
    yield from chosen


def _keys(files: Sequence[Path]) -> tuple[dict[str, list[set[str]]], list[str]]:
    """Each file's keys by kind, and the files that could not be read."""
    from statelab.data.corpus import documents
    from statelab.data.names import entities, identifiers, numbers

    keys: dict[str, list[set[str]]] = collections.defaultdict(list)
    problems = {}
    for file in files:
        try:
            (text,) = documents(str(file)).values() if file.stat().st_size else [""]
            if file.suffix.lower() in PYTHON:
                keys["identifiers"].append(identifiers(text))
            else:
                keys["entities"].append(entities(text))
                keys["numbers"].append(numbers(text))
        except SyntaxError as error:
            problems[str(file)] = f"{file} is not valid Python: line {error.lineno}: {error.msg}"
        except (RecursionError, MemoryError):
            problems[str(file)] = f"{file} is nested too deeply for Python's parser"
        except (ValueError, OSError) as error:
            problems[str(file)] = str(error)
    if len(problems) == len(files):
        raise InputError(next(iter(problems.values())))
    for problem in problems.values():
        note(f"Skipped: {problem}")
    return keys, list(problems)
