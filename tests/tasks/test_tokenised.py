"""Tokenizers, files of tokens, and the loss of a large vocabulary."""

import chex
import fsspec
import jax
import numpy as np
import optax
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import statelab
from statelab.data.source import Source
from statelab.launch.errors import InputError
from statelab.launch.training.feeding import Feed, block_shapes
from statelab.launch.training.layout import Layout
from statelab.launch.training.step import training_keys
from statelab.tasks.head_loss import head_loss
from statelab.tasks.text import Text

COUNTING = np.arange(12_800)  # 128 in each of 100 records
DRAWS = np.random.default_rng(0).integers(0, 2**32, (500, 3), np.uint32)
VERSE = "Le café de la gare est fermé, señor; naïve owls hoot at noon. " * 200


def windows(path, split="train", vocabulary=20_000):
    return Source(tokens=str(path), vocabulary=vocabulary).opened().windows(split, 9, DRAWS)


def test_every_form_of_a_file_of_tokens_gives_the_same_windows(tmp_path, bucket):
    np.save(tmp_path / "all.npy", COUNTING)
    np.save(tmp_path / "rows.npy", COUNTING.reshape(-1, 100).astype(">i4"))
    COUNTING.astype("<u2").tofile(tmp_path / "raw.bin")
    header = np.pad(np.int32([20240520, 1, len(COUNTING)]), (0, 253))
    (tmp_path / "headed.bin").write_bytes(header.tobytes() + (tmp_path / "raw.bin").read_bytes())
    (tmp_path / "parts").mkdir()
    for name, part in zip("abcd", np.split(COUNTING, [1000, 1000, 1005]), strict=True):
        np.save(tmp_path / "parts" / name, part)
    (tmp_path / "parts/README.md").write_text("What these are.")
    fsspec.filesystem("gs").put(f"{tmp_path}/parts/", "gs://bucket/parts", recursive=True)

    want = windows(tmp_path / "all.npy")
    assert (np.diff(want) == 1).mean() > 0.99 and want.max() > 12_000
    for name in "rows.npy", "raw.bin", "headed.bin", "parts":
        np.testing.assert_array_equal(windows(tmp_path / name), want)
    remote = Source(tokens="gs://bucket/parts", vocabulary=20_000)
    np.testing.assert_array_equal(remote.windows("train", 9, DRAWS[:20]), want[:20])
    assert not set(want.flat) & set(windows(tmp_path / "all.npy", "test").flat)


def test_a_file_that_would_be_misread_is_refused(tmp_path):
    COUNTING.astype("<i4").tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "real.npy", COUNTING / 2)
    np.save(tmp_path / "all.npy", COUNTING)
    (tmp_path / "short.npy").write_bytes((tmp_path / "all.npy").read_bytes()[:-8])
    (tmp_path / "text.npy").write_text("1 2 3")
    for name, cause in {
        "wide.bin": "32 or 64 bits",
        "real.npy": "must hold integers",
        "short.npy": "cut short",
        "text.npy": "not a .npy file",
        "absent": "no .npy or .bin",
    }.items():
        with pytest.raises(ValueError, match=cause):
            windows(tmp_path / name)
    with pytest.raises(ValueError, match=r"outside the vocabulary of 256; set task\.vocabulary"):
        windows(tmp_path / "all.npy", vocabulary=256)


def test_blocks_read_ahead_hold_the_examples_of_their_steps(tmp_path):
    np.save(tmp_path / "all.npy", COUNTING)
    task = Text(Source(tokens=str(tmp_path), vocabulary=20_000), 5)
    layout = Layout(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("seed", "data")))
    keys, seeds = lambda seed, step: training_keys(8, seed, step), {0: 7, 1: 2**32 - 1}
    feed = Feed(task, layout, seeds, keys, block_shapes(task, layout, 2, 8))
    for step in 3, 17, 18, 500, 0:
        got = np.asarray(feed.at(step).tokens)[:, step % feed.steps]
        want = [jax.vmap(task.sample)(keys(np.uint32(s), step)).tokens for s in seeds.values()]
        np.testing.assert_array_equal(got, want)
    feed.close()


def test_the_heads_loss_and_gradients_match_optax_in_a_fraction_of_the_memory():
    rng = np.random.default_rng(0)
    hidden, head = rng.normal(size=(2, 203, 4)).astype("f"), rng.normal(size=(4, 3000)).astype("f")
    labels = rng.integers(0, 3000, (2, 203))

    def plain(hidden, head):
        return 3 * optax.softmax_cross_entropy_with_integer_labels(hidden @ head, labels).mean()

    ours = jax.jit(jax.value_and_grad(lambda *x: 3 * head_loss(*x, labels), (0, 1)))
    want = jax.value_and_grad(plain, (0, 1))(hidden, head)
    chex.assert_trees_all_close(ours(hidden, head), want, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(3 * head_loss(hidden, head, labels), want[0], 1e-5)
    scratch = ours.lower(hidden, head).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 0.6 * labels.size * 3000 * 4


@pytest.mark.usefixtures("unoptimised")
def test_a_tokenised_bfloat16_run_learns_its_text_and_writes_it(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([VERSE], trainers.BpeTrainer(initial_alphabet=alphabet))
    tokenizer.enable_truncation(4)  # as some published files have
    tokenizer.save(f"{tmp_path}/tokenizer.json")
    (tmp_path / "verse.txt").write_text(VERSE)
    settings = {"task.path": f"{tmp_path}/verse.txt", "task.tokenizer": str(tmp_path)}
    settings |= {"train.steps": 80, "train.lr": 0.02, "train.batch": 8, "eval.windows": 64}
    options = {"preset": "smoke", "arms": "attention", "seeds": [0], "workdir": tmp_path / "run"}
    rows = statelab.run("text", settings | {"model.dtype": "bfloat16"}, **options).rows
    found, trained = (
        dict(rows[["metric", "value"]].values),
        statelab.load(tmp_path / "run", "attention"),
    )
    assert trained.config.task.vocabulary == 384
    tokenizer.no_truncation()
    bytes_a_token = len(VERSE.encode()) / len(tokenizer.encode(VERSE))
    assert found["bits_per_token"] / found["bits_per_byte"] == pytest.approx(
        bytes_a_token, rel=0.05
    )
    assert trained.generate("Le café de", 6, temperature=0) == " la gare est fermé, señor"
    with pytest.raises(InputError, match="cannot open the tokenizer"):
        statelab.run("text", {"task.tokenizer": f"{tmp_path}/absent.json"})


@pytest.mark.usefixtures("unoptimised")
def test_a_bad_token_deep_in_a_file_stops_the_run_by_name(tmp_path):
    np.save(tmp_path / "all.npy", np.where((COUNTING > 3000) & (COUNTING < 12_000), 300, 1))
    with pytest.raises(InputError, match=r"all\.npy holds the token 300"):
        options = {
            "preset": "smoke",
            "arms": "attention",
            "seeds": [0],
            "workdir": tmp_path / "run",
        }
        statelab.run("text", {"task.tokens": f"{tmp_path}/all.npy"}, **options)
