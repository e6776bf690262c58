"""A causal language model from transformers. No other module of the project uses PyTorch."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from statelab.launch.errors import InputError

BATCH_TOKENS = 2048


@contextlib.contextmanager
def _loading(name: str) -> Iterator[str]:
    folder = Path(name).expanduser()
    try:
        yield str(folder) if folder.exists() else name
    except Exception as error:  # the hub, the config and each weight format raise their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {name}: {reason}") from error


def read_config(name: str) -> Any:
    with _loading(name) as source:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


class Tokenizer:
    def __init__(self, name: str) -> None:
        with _loading(name) as source:
            self._inner = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )
        bos = [self._inner.bos_token_id]
        self.start: list[int] = bos if self._inner.encode("a")[:1] == bos else []

    def encode(self, text: str) -> list[int]:
        """A corpus that mentions a special token does not get that token."""
        return self._inner.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens, clean_up_tokenization_spaces=False)


class LanguageModel:
    def __init__(self, name: str, dtype: str) -> None:
        with _loading(name) as source:
            model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        if loaded["missing_keys"]:  # transformers would fill them at random
            raise InputError(f"{name} has no weights for {min(loaded['missing_keys'])}")
        self.name, self.tokenizer, self.parameters = name, Tokenizer(name), model.num_parameters()
        self.config = model.config.get_text_config().to_dict()
        self.positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        one, other = (self._run([[1, last]]).logits[0, 0].float() for last in (2, 3))
        if (one - other).norm() > 0.01 * one.norm():
            raise InputError(f"{name} is not a causal language model: it sees later tokens")

    def answer(self, prompts: Sequence[list[int]], answers: Sequence[int]) -> tuple[float, float]:
        """The accuracy over the whole vocabulary, and the answers' mean log-probability."""
        logits = (self._run(batch, logits_to_keep=1).logits[:, -1] for batch in _batches(prompts))
        scores = (row for batch in logits for row in self._finite(batch.float().log_softmax(-1)))
        scored = [(row.argmax() == a, row[a]) for row, a in zip(scores, answers, strict=True)]
        accuracy, log_probability = np.mean(scored, axis=0, dtype=float)
        return accuracy, log_probability

    def features(self, texts: Sequence[str], most: int) -> np.ndarray:
        """[layers, texts, width]: the mean over tokens of at most `most` evenly spaced layers."""
        start, means = self.tokenizer.start, []
        rows = [start + self.tokenizer.encode(text) for text in texts]
        if self.positions and max(map(len, rows)) > self.positions:
            raise InputError(f"{self.name} takes {self.positions} tokens; lower alignment.tokens")
        for batch in _batches(rows):
            hidden = self._run(batch, logits_to_keep=1, output_hidden_states=True).hidden_states
            kept = np.linspace(0, len(hidden) - 1, min(most, len(hidden))).round().astype(int)
            for row, tokens in enumerate(batch):
                span = slice(len(start), len(tokens))
                means.append([self._finite(hidden[i][row, span].float().mean(0)) for i in kept])
        width = max(map(len, means[0]))  # OPT's last layer is narrower; zeros change neither metric
        return np.stack([[np.pad(x, (0, width - len(x))) for x in row] for row in means], axis=1)

    @torch.inference_mode()
    def _run(self, batch: Sequence[list[int]], **options: Any) -> Any:
        """Padding goes last, where a causal model needs no mask for it."""
        tokens = torch.tensor(list(itertools.zip_longest(*batch, fillvalue=batch[0][0]))).T
        return self._model(tokens.contiguous().to(self._model.device), use_cache=False, **options)

    def _finite(self, x: torch.Tensor) -> np.ndarray:
        if x.isnan().any() or x.isposinf().any():
            raise InputError(f"{self.name} overflows in {self._model.dtype}; try dtype=float32")
        return x.cpu().numpy()


def _batches(rows: Sequence[list[int]]) -> Iterator[Sequence[list[int]]]:
    size = max(1, BATCH_TOKENS // max(map(len, rows)))
    return (rows[first : first + size] for first in range(0, len(rows), size))
