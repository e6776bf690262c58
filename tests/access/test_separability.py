import json
import random
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_hybrid.separability import colliding_numbers, colliding_words, separability
from statelab.data.names import entities, identifiers, numbers
from statelab.launch.errors import InputError

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def by_every_pair(keys, near):
    return sum(any(near(key, other) for other in keys - {key}) for key in keys)


@quick
@given(st.sets(st.text("abcA", min_size=4, max_size=12), max_size=25))
def test_words_against_every_pair(keys):
    def near(*pair):
        a, b = ({*zip(k, k[1:], k[2:], strict=False)} for k in map(str.lower, pair))
        return len(a & b) / len(a | b) >= 0.5

    assert colliding_words(keys) == by_every_pair(keys, near)


@quick
@given(st.sets(st.text("012", min_size=4, max_size=5), max_size=25))
def test_numbers_against_every_pair(keys):
    def near(a, b):
        return len(a) == len(b) and sum(map(str.__ne__, a, b)) <= 1

    assert colliding_numbers(keys) == by_every_pair(keys, near)


def test_keys_of_text():
    text = (
        'Young Isaac met Émile Zola, Bob and Edmond\nHalley in 1666. "Later" he left NASA\n\n'
        "Heading for One Two Three Four Fives with 123, 20240101 and x9999."
    )
    assert entities(text) == {"Émile Zola", "Edmond Halley", "One Two Three Four", "Fives"}
    assert entities(unicodedata.normalize("NFD", text)) == entities(text)
    assert numbers(text) == {"1666", "20240101"}


def test_keys_of_code():
    source = """
class Reader:
    def __init__(self, argument):
        self.attribute = first, *rest = used_only
        for item in argument: x = "\\d"
async def _fetch(): ...
"""
    assert identifiers(source) == {"Reader", "first", "rest", "item", "_fetch"}


def test_windows_pool_keys_and_lone_keys_are_skipped():
    files = [{"alpha_one", "gamma"}, {"alpha_ones"}, {"delta", "gamma"}]
    single, pooled = separability(files), separability(files, 8)
    assert (single.windows, single.keys, single.share) == (2, 4, 1)
    assert (pooled.windows, pooled.keys, pooled.share) == (1, 4, 0.5)
    assert separability([{"alone"}]) is None


def test_the_papers_sampling_overstates_separability():
    rng = random.Random(0)
    stems = ["".join(rng.choices("abcdefghijklmnop", k=10)) for _ in range(1000)]
    found = separability([{stem + end for stem in stems for end in "xy"}])
    assert found.share == 0
    assert found.share_as_sampled == pytest.approx(0.75, abs=0.03)  # a quarter keep their twin


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "hidden.py").write_text("never = nevers = 0")
    (tmp_path / "code.py").write_text("read_file = read_files = write = other = 0")
    (tmp_path / "__init__.py").touch()
    (tmp_path / "old.py").write_text("print 'hello'")
    (tmp_path / "library.so").write_bytes(bytes(range(256)))
    (tmp_path / "NOTES.TXT").write_text("In 1666, 1667\r\nand 2024.", encoding="utf-16")
    return tmp_path


def test_the_command_on_a_folder(project, command):
    content = json.loads(command("collisions", project, project / "code.py", "--json").stdout)
    assert (content["files"], content["skipped"]) == (3, [str(project / "old.py")])
    found = {(r["kind"], r["window"]): (r["keys"], r["colliding"]) for r in content["results"]}
    assert found == {
        (kind, window): counts
        for kind, counts in {"numbers": (3, 2), "identifiers": (4, 2)}.items()
        for window in (1, 8)
    }
    table = command("collisions", project, "--glob", "**/*.py", "--window", 1).stdout
    assert table.splitlines()[2].split() == [
        "identifiers",
        "1",
        "1",
        "4",
        "50.0%",
        "50.0%",
        "56.2%",
    ]


@pytest.mark.parametrize("pattern", ["**/", "**//", "**/.", "src/", "", "."])
def test_a_glob_that_names_no_files_is_refused(project, command, pattern):
    error = command("collisions", project, "--glob", pattern).exception
    assert isinstance(error, InputError)
    assert "names no files" in str(error)


@pytest.mark.parametrize(("pattern", "files"), [("src/**/*.py", 3), ("src/*.py", 1), ("src/**", 3)])
def test_two_stars_are_any_number_of_folders(project, command, pattern, files):
    (project / "src/a/b").mkdir(parents=True)
    for folder in ("src", "src/a", "src/a/b"):
        (project / folder / "code.py").write_text("first = second = 0")
    found = command("collisions", project, "--glob", pattern, "--json").stdout
    assert json.loads(found)["files"] == files


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "does not exist"),
        ("old.py", "not valid Python: line 1"),
        ("library.so", "not a text file"),
        ("__init__.py", "nothing to compare"),
    ],
)
def test_bad_input(project, command, name, cause):
    error = command("collisions", project / name).exception
    assert isinstance(error, InputError)
    assert cause in str(error)
