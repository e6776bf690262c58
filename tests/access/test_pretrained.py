"""Study `pretrained`, on the real pythia-70m and on tiny random models of the other families."""

import itertools
import re

import numpy as np
import pytest

import statelab
from ssm_hybrid.alignment import linear_cka, mutual_knn
from statelab.launch.analysis.claims import select
from statelab.launch.errors import InputError
from statelab.tasks.facts import VALUES, PlantedFacts

pytestmark = pytest.mark.xdist_group("transformers")
PYTHIA = "EleutherAI/pythia-70m"
TEXT = " ".join(f"w{n}" for n in np.random.default_rng(0).integers(200, size=3000))


@pytest.fixture(scope="module")
def tiny(transformers, tmp_path_factory):
    """Folders of random models, with a tokenizer of whole words that is not Pythia's."""
    import tokenizers
    import torch

    folder = tmp_path_factory.mktemp("models")
    (folder / "corpus.txt").write_text(TEXT)
    words = ["?", "<s>", *VALUES.split(), *sorted(set(TEXT.split()))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(words, range(999), strict=False)), "?")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    sizes = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 48, "initializer_range": 0.3}
    torch.manual_seed(0)
    for family in ("mamba", "rwkv", "gpt2", "bert"):
        config = transformers.AutoConfig.for_model(family, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    return folder


@pytest.fixture(scope="module")
def modules(transformers):
    from statelab.launch.studies.pretrained import instruments, models

    return instruments, models


@pytest.mark.parametrize(("load", "length", "depth"), [(1, 40, 0), (8, 300, 0.1), (64, 1900, 0.9)])
def test_a_prompt_has_its_length_its_depth_and_one_right_answer(load, length, depth):
    # The tokens are the words themselves, so the prompt can be read back.
    task = PlantedFacts(str.split, TEXT, ["<s>"])
    for seed in range(5):
        prompt, answer = task.sample(np.random.default_rng(seed), load, length, depth)
        text = " ".join(prompt)
        facts = re.findall(r"word for the (\w+ \w+) is (\w+)\.", text)
        asked = re.search(r"word for the (\w+ \w+)\? The code word for the \1 is$", text)[1]
        assert (len(prompt), len(dict(facts)), dict(facts)[asked]) == (length, load, answer)
        filler = [token for token in prompt if re.search(r"\d", token)]
        assert prompt.index("The") - 1 == round(depth * len(filler))
        assert " ".join(filler) in f"{TEXT}{TEXT}"


def test_prompts_that_cannot_be_made():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="the corpus has"):
        PlantedFacts(str.split, "too short").sample(rng, 2, 100, 0.5)
    with pytest.raises(ValueError, match="more than 20 tokens"):
        PlantedFacts(str.split, TEXT).sample(rng, 2, 20, 0.5)
    with pytest.raises(ValueError, match="spells 0 of the 50"):
        PlantedFacts(list, TEXT).sample(rng, 2, 500, 0.5)


def test_the_real_pythia_copies_a_lone_fact(modules, transformers):
    model = modules[1].LanguageModel(PYTHIA, "float32")
    task = PlantedFacts(model.tokenizer.encode, TEXT)
    drawn = [task.sample(np.random.default_rng(seed), 1, 40, 0.9) for seed in range(6)]
    prompts, answers = zip(*drawn, strict=True)
    right, wrong = model.answer(prompts, answers), model.answer(prompts, np.roll(answers, 1))
    assert right[1] > wrong[1] + 3
    assert right[0] > wrong[0]
    assert 0 not in model.tokenizer.encode("<|endoftext|>")


def test_every_arm_runs_and_claims_that_lack_models_are_incomplete(tiny, tmp_path):
    names = [str(tiny / family) for family in ("mamba", "rwkv", "gpt2")]
    settings = {"models": ",".join(names), "corpus": tiny / "corpus.txt"}
    settings["retrieval.lengths"] = (40, 64)
    report = statelab.run("pretrained", settings, preset="smoke", workdir=tmp_path)
    lengths = select(report.rows, metric="accuracy").groupby("arm")["L"].max()
    assert lengths[names].tolist() == [64, 64, 40]  # only attention runs out of positions
    assert select(report.rows, metric="mutual_knn")["value"].between(0, 1).tolist() == [True] * 3
    verdicts = {verdict["claim"]: verdict["verdict"] for verdict in report.verdicts}
    assert verdicts.pop("A-iii") != "incomplete"
    assert set(verdicts.values()) == {"incomplete"}
    assert len(list(tmp_path.glob("figures/*.png"))) == 3


@pytest.mark.parametrize("family", ["mamba", "rwkv", "gpt2"])
def test_batches_and_padding_change_nothing(modules, transformers, tiny, family):
    import torch

    model = modules[1].LanguageModel(str(tiny / family), "float32")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny / family)
    texts = ["w1 w2 w3 w4 w5", "w6 w7"]
    features = model.features(texts, most=2)
    for row, text in enumerate(texts):
        tokens = [1, *model.tokenizer.encode(text)]
        with torch.no_grad():
            output = plain(torch.tensor([tokens]), output_hidden_states=True)
        means = [output.hidden_states[layer][0, 1:].mean(0) for layer in (0, -1)]
        np.testing.assert_allclose(features[:, row], np.stack(means), rtol=1e-3, atol=1e-4)
        best = output.logits[0, -1].log_softmax(-1).max(0)
        assert model.answer([tokens], [int(best.indices)]) == pytest.approx(
            (1, float(best.values)), abs=1e-4
        )


def test_each_metric_is_maximised_over_all_pairs_of_layers(modules):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 40, 6)) + 2, rng.normal(size=(4, 40, 9))
    y[2, :, :6] += x[1]
    found = modules[0].Layers(x, 5).best_with(modules[0].Layers(y, 5))
    pairs = list(itertools.product(x, y))
    assert found["mutual_knn"] == max(mutual_knn(a, b, 5) for a, b in pairs)
    assert found["linear_cka"] == max(linear_cka(a, b) for a, b in pairs)


def test_snippets_start_with_every_texts_beginning_and_never_repeat(modules, tiny):
    tokenizer = modules[1].Tokenizer(str(tiny / "gpt2"))
    texts = ["w1 w2 w3 w4", "w9", "w1 w2", "w5 w6"]
    assert modules[0].snippets(texts, tokenizer, 3, 2) == ["w1 w2", "w5 w6", "w3 w4"]
    with pytest.raises(InputError, match="3 distinct snippets"):
        modules[0].snippets(["w1 w2 w3 w4 w5 w6"], tokenizer, 4, 2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"models": "{}/bert"}, "not a causal language model"),
        ({"models": "{0}/gpt2,{0}/absent"}, "cannot load .*absent"),
        ({"models": "{}/gpt2"}, "takes 48 tokens"),
        ({"models": "{}/gpt2", "corpus": "{}/nowhere"}, "nowhere does not exist"),
        ({"models": " , "}, "at least one"),
        ({"retrieval.depths": "0.5,2"}, "retrieval.depths must be a number from 0.0 to 1.0"),
        ({"retrieval.loads": "64"}, "no load fits"),
    ],
)
def test_bad_requests(tiny, tmp_path, settings, cause):
    settings = {k: v.format(tiny) for k, v in ({"corpus": "{}/corpus.txt"} | settings).items()}
    with pytest.raises(InputError, match=cause):
        statelab.run("pretrained", settings, preset="smoke", workdir=tmp_path)
    assert not list(tmp_path.glob("cells/*/*/result.json"))
