"""Planted-fact retrieval, in the tokens of any pretrained model (arXiv:2607.14144, G.3).

A prompt is filler, a block of facts, more filler, and a question whose answer is one token.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

ADJECTIVES = """angry bold brave bright busy calm clever dark eager fast gentle giant happy heavy
    hungry kind lazy little loud lucky old proud quiet rough shy sleepy small swift tall wild"""
ANIMALS = """bat bear bee bird cat cow crab crow deer dog duck eagle fish fox frog goat horse lion
    monkey mouse owl pig rabbit rat shark sheep snake spider tiger wolf"""
VALUES = """apple ball bed bell boat book bottle bread bridge candle castle chair cheese clock cloud
    coat coffee desk door engine fire flower forest garden glass gold hammer hat island jacket lamp
    lemon milk mirror moon mountain ocean paper piano rain river rope salt silver snow stone sugar
    train tree wheel"""
NAMES = [f"{adjective} {animal}" for adjective in ADJECTIVES.split() for animal in ANIMALS.split()]
STEM = "The code word for the {} is"
QUESTION = "\nWhat is the code word for the {}?\n"
FEWEST_VALUES = 10


def fits(load: int, length: int) -> bool:
    """The paper's rule: at 13 tokens each, facts may fill 85% of a prompt."""
    return 13 * load <= 0.85 * length


@dataclasses.dataclass(frozen=True)
class PlantedFacts:
    encode: Callable[[str], list[int]]
    filler: str
    start: Sequence[int] = ()  # the tokens that the model expects before any text

    @functools.cached_property
    def values(self) -> dict[str, int]:
        """The words that are one token after the stem, and that token."""
        stem = STEM.format(NAMES[0])
        before = self.encode(stem)
        ends = {word: self.encode(f"{stem} {word}") for word in VALUES.split()}
        single = {word: tokens[-1] for word, tokens in ends.items() if tokens[:-1] == before}
        if (distinct := len(set(single.values()))) < FEWEST_VALUES:
            raise ValueError(
                f"the tokenizer spells {distinct} of the {len(ends)} code words as one token; "
                f"exact retrieval needs {FEWEST_VALUES}"
            )
        return single

    def sample(
        self, rng: np.random.Generator, load: int, length: int, depth: float
    ) -> tuple[list[int], int]:
        """A prompt of exactly `length` tokens, and its answer.

        `depth` is the share of the filler that comes before the facts. It draws nothing, so equal
        generators give the same facts and filler at every depth.
        """
        first, names = rng.integers(len(self.filler)), rng.choice(NAMES, load, replace=False)
        words = np.array(list(self.values))[(rng.random(load) * len(self.values)).astype(int)]
        asked = rng.integers(load)
        lines = (f"{STEM.format(name)} {word}.\n" for name, word in zip(names, words, strict=True))
        facts = self.encode("\n" + "".join(lines))
        question = self.encode(QUESTION.format(names[asked]) + STEM.format(names[asked]))
        room = length - len(self.start) - len(facts) - len(question)
        if room < 0:
            raise ValueError(f"{load} facts and a question take more than {length} tokens")
        filler, split = self._filler_from(int(first), room), round(depth * room)
        prompt = [*self.start, *filler[:split], *facts, *filler[split:], *question]
        return prompt, self.values[words[asked]]

    def _filler_from(self, first: int, count: int) -> list[int]:
        """`count` tokens from this character on. The text's beginning follows its end."""
        span = 4 * count
        while True:
            text = self.filler[first : first + span]
            tokens = self.encode(text + self.filler[: min(first, span - len(text))])
            if len(tokens) >= count:
                return tokens[:count]
            if span >= len(self.filler):
                raise ValueError(f"the corpus has {len(tokens)} tokens; a prompt needs {count}")
            span *= 2
