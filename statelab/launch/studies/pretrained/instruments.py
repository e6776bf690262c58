"""The two measurements: retrieval by one model, and alignment between every two."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ssm_hybrid.access import from_config
from ssm_hybrid.alignment import linear_cka, neighbours, shared_share
from statelab.data.corpus import documents
from statelab.launch.errors import InputError
from statelab.launch.studies.pretrained.models import LanguageModel, Tokenizer
from statelab.launch.study import Row
from statelab.launch.terminal import note
from statelab.tasks.facts import PlantedFacts, fits

FILLER_DOCUMENTS = 400
LONGEST_TOKEN = 32  # characters; so much text for each token of a snippet is always enough


def retrieval(name: str, config: ConfigDict, seed: int) -> Iterator[Row]:
    filler = "\n".join(_corpus(config.corpus)[:FILLER_DOCUMENTS])
    model, settings = LanguageModel(name, config.dtype), config.retrieval
    tokenizer, access = model.tokenizer, _access_class(model.config)
    task = PlantedFacts(tokenizer.encode, filler, tokenizer.start)
    about = {"family": model.config["model_type"], "access": access}
    yield {"metric": "parameters", "value": model.parameters} | about

    lengths = sorted(set(settings.lengths))
    # A recurrence has no positions to run out of: the paper runs RWKV past its 1,024.
    if model.positions and access != "pure-compressive" and lengths[-1] > model.positions:
        if lengths[0] > model.positions:
            raise InputError(f"{name} takes {model.positions} tokens; lower retrieval.lengths")
        note(f"{name} takes {model.positions} tokens, so longer prompts are left out.")
        lengths = [length for length in lengths if length <= model.positions]
    for L, N, depth in itertools.product(
        lengths, sorted(set(settings.loads)), sorted(set(map(float, settings.depths)))
    ):
        if not fits(N, L):
            continue
        rngs = (np.random.default_rng([seed, N, L, index]) for index in range(settings.instances))
        try:
            prompts, answers = zip(*(task.sample(rng, N, L, depth) for rng in rngs), strict=True)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        accuracy, log_probability = model.answer(prompts, answers)
        note(f"{name}, L={L}, N={N}, depth {depth}: accuracy {accuracy:.3f}")
        where = {"L": L, "N": N, "depth": depth, "instances": settings.instances}
        yield {"metric": "accuracy", "value": accuracy} | where
        yield {"metric": "log_probability", "value": log_probability} | where


def alignment(names: Sequence[str], config: ConfigDict) -> Iterator[Row]:
    settings, layers = config.alignment, {}
    texts = snippets(
        _corpus(config.corpus), Tokenizer(names[0]), settings.snippets, settings.tokens
    )
    for name in names:
        note(f"{name}: reading {len(texts)} snippets")
        features = LanguageModel(name, config.dtype).features(texts, settings.layers)
        layers[name] = Layers(features, settings.k)
    for first, second in itertools.combinations(names, 2):
        for metric, value in layers[first].best_with(layers[second]).items():
            yield {"metric": metric, "value": value, "first": first, "second": second}


def snippets(texts: Sequence[str], tokenizer: Tokenizer, count: int, tokens: int) -> list[str]:
    """The first `tokens` of each text; then, while there are too few, the next `tokens` of each.

    They are text, so that models with other tokenizers read the same. Repeats are left out.
    """
    found: dict[str, None] = {}
    waiting = collections.deque((text, 0) for text in texts)
    while waiting and len(found) < count:
        text, start = waiting.popleft()
        ahead = tokenizer.encode(text[start : start + LONGEST_TOKEN * tokens])
        if len(ahead) >= tokens and (snippet := tokenizer.decode(ahead[:tokens])):
            found[snippet] = None
            waiting.append((text, start + len(snippet)))
    if len(found) < count:
        raise InputError(
            f"the corpus has {len(found)} distinct snippets of {tokens} tokens, "
            f"and alignment.snippets is {count}"
        )
    return list(found)


class Layers:
    """One model's features, with all that a comparison needs of it computed once."""

    def __init__(self, features: np.ndarray, k: int) -> None:
        self.features = features
        self.neighbours = [neighbours(x.astype(np.float64), k) for x in features]
        centred = features - features.mean(axis=1, keepdims=True)
        grams = (centred @ centred.mT).reshape(len(features), -1)
        self.grams = grams / np.maximum(np.linalg.norm(grams, axis=1, keepdims=True), 1e-30)

    def best_with(self, other: "Layers") -> dict[str, float]:
        """Each metric at the pair of layers that maximises it."""
        # CKA is the cosine of two Gram matrices, so one product ranks every pair of layers.
        cosines = self.grams @ other.grams.T
        mine, theirs = np.unravel_index(cosines.argmax(), cosines.shape)
        pairs = itertools.product(self.neighbours, other.neighbours)
        return {
            "mutual_knn": max(itertools.starmap(shared_share, pairs)),
            "linear_cka": linear_cka(self.features[mine], other.features[theirs]),
        }


def _corpus(source: str) -> list[str]:
    try:
        return list(documents(source).values())
    except ValueError as error:
        raise InputError(f"corpus: {error}") from error


def _access_class(config: dict[str, Any]) -> str:
    try:
        return from_config(config).access_class
    except ValueError:
        return "unknown"
