"""Users' text and TFDS datasets, read and written with no network and no TensorFlow."""

import subprocess
import sys

import fsspec
import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from click.testing import CliRunner

from statelab.cli import statelab
from statelab.data.corpus import documents
from statelab.data.source import Source
from statelab.launch.errors import InputError
from statelab.tasks.text import Text

PROSE = "Café owners say “naïve” – and mean it.\nThe second line costs £3, señor.\n" * 30
NUMBERED = "".join(f"{line:07}\n" for line in range(1600))  # 16 lines in each of 100 records


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*_):
        pytest.fail("something reached for the network")

    monkeypatch.setattr("socket.getaddrinfo", refuse)


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "a.txt").write_bytes(PROSE.replace("\n", ending).encode(encoding))
    (tmp_path / ".DS_Store").write_bytes(bytes(range(256)))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "b.txt").write_bytes("a ± b °C".encode(encoding))
    assert documents(str(tmp_path)) == {"a.txt": PROSE, "b.txt": "a ± b °C"}


def test_what_is_not_text_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent does not exist"):
        Source(str(tmp_path / "absent")).opened()
    with pytest.raises(ValueError, match=f"{tmp_path.name} holds no text"):
        Source(str(tmp_path)).opened()
    (tmp_path / "note.txt").write_text("too short")
    with pytest.raises(ValueError, match="too little text"):
        Source(str(tmp_path)).opened()
    (tmp_path / "image.png").write_bytes(np.random.default_rng(0).bytes(5000))
    with pytest.raises(ValueError, match=r"image\.png is not a text file"):
        Source(str(tmp_path)).opened()
    for dataset in ("no_such_dataset", str(tmp_path)):
        with pytest.raises(ValueError, match=f"cannot open the TFDS dataset {dataset}"):
            Source(tfds=dataset).opened()


def lines_seen(source, split):
    keys = jax.random.split(jax.random.key(0), 3000)
    windows = np.uint8(jax.vmap(Text(source, 23, split).sample)(keys).tokens)
    np.testing.assert_array_equal(Text(source, 23, split).sample(keys[5]).tokens, windows[5])
    return {int(line) for window in windows for line in window.tobytes().split() if len(line) == 7}


def test_a_folders_splits_share_no_text_and_an_edit_changes_the_digest(tmp_path):
    (tmp_path / "a.txt").write_text(NUMBERED)
    source = Source(str(tmp_path)).opened()
    train, validation, test = (
        lines_seen(source, split) for split in ("train", "validation", "test")
    )
    assert test == {line for line in range(1600) if line // 16 % 20 == 19}
    assert len(validation) == 80 and len(train) > 1300
    assert not train & (test | validation) and not test & validation
    (tmp_path / "a.txt").write_text(NUMBERED.replace("0000800", "0000801"))
    assert Source(str(tmp_path)).opened().digest != source.digest


def test_text_in_a_bucket_reads_as_on_disk(tmp_path, bucket):
    (tmp_path / "deep").mkdir()
    for name in "a.txt", "deep/b.txt", ".hidden":
        (tmp_path / name).write_text(f"The text of {name}\r\n")
    fsspec.filesystem("gs").put(f"{tmp_path}/", "gs://bucket/notes", recursive=True)
    assert documents("gs://bucket/notes/") == documents(str(tmp_path))
    assert list(documents("gs://bucket/notes/a.txt").values()) == ["The text of a.txt\n"]
    with pytest.raises(ValueError, match="gs://bucket/note does not exist"):
        documents("gs://bucket/note")


def test_a_tfds_dataset_keeps_its_own_test_split(tmp_path, bucket):
    class Numbers(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION, name = tfds.core.Version("1.0.0"), "numbers"

        def _info(self):
            features = tfds.features.FeaturesDict({"body": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples(0), "test": self._generate_examples(40)}

        def _generate_examples(self, first):
            return ((line, {"body": f"{line:07}"}) for line in range(first, first + 40))

    builder = Numbers(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    source = Source(tfds=str(builder.data_dir), field="body").opened()
    fsspec.filesystem("gs").put(f"{builder.data_dir}/", "gs://bucket/numbers", recursive=True)
    assert Source(tfds="gs://bucket/numbers", field="body").opened().digest == source.digest
    train, validation, test = (
        lines_seen(source, split) for split in ("train", "validation", "test")
    )
    assert test == set(range(40, 80)) and len(validation) == 2
    assert train == set(range(40)) - validation
    with pytest.raises(ValueError, match=r"no text field 'text'; it has \['body'\]"):
        Source(tfds=str(builder.data_dir)).opened()


CHECK = """
import itertools, sys
import tensorflow_datasets as tfds
builder = tfds.builder_from_directory(sys.argv[1])
splits, group = builder.as_data_source(), list(itertools.permutations(range(5)))
assert (len(splits["train"]), len(splits["test"])) == (300, 5)
assert builder.info.metadata["config"]["task.T"] == 12
words = [example for split in splits.values() for example in split]
assert len({tuple(word["tokens"]) for word in words}) == 305
for word in words:
    factors = (group[token] for token in word["tokens"])
    so_far = itertools.accumulate(factors, lambda a, b: [a[i] for i in b])
    assert [group.index(tuple(p)) for p in so_far] == list(word["products"])
assert not {"statelab", "tensorflow"} & set(sys.modules)
"""


def test_an_exported_task_loads_with_tfds_alone_and_is_never_overwritten(tmp_path):
    command = ["export", "s5", "task.T=12", "--train=300", "--test=5", f"--out={tmp_path}/words"]
    CliRunner().invoke(statelab, command, catch_exceptions=False)
    subprocess.run([sys.executable, "-c", CHECK, tmp_path / "words"], check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["words"]
    with pytest.raises(InputError, match="already holds"):
        CliRunner().invoke(statelab, command, catch_exceptions=False)
