"""The registered depths for a cycle of length K."""

import dataclasses
from collections.abc import Mapping

from ncr.arms import TRAINED_DEPTHS

HOLDS = 0.9
MAX_DEPTH = 2**24  # the O(h) arms take a step for each, and float32 has lost the phase by then
COLLAPSE_DEPTHS = (1, 2, 3, 5, 13, 21)


@dataclasses.dataclass(frozen=True)
class Grid:
    K: int

    @property
    def ladder(self) -> list[int]:
        multiples = [2**n for n in range(8)] + ([3] if self.K == 8 else [])
        return sorted(m * self.K - 3 for m in multiples)

    @property
    def rungs(self) -> list[int]:
        """At K=12, h* is not on the ladder."""
        return sorted({*self.ladder, self.star})

    @property
    def far(self) -> list[int]:
        """More rungs, which are not registered, for a write that is nearly exact."""
        return [h for n in (10, 12, 14, 17) if (h := 2**n * self.K - 3) <= MAX_DEPTH]

    @property
    def star(self) -> int:
        """h*, where the arms are compared."""
        return self.sweep[-1] - 3

    @property
    def sweep(self) -> range:
        """One depth of each residue, around h*."""
        last = (5 if self.K == 12 else 8) * self.K
        return range(last - self.K + 1, last + 1)

    @property
    def p2_point(self) -> int:
        return 4 * self.K - 3

    @property
    def measured(self) -> list[int]:
        return sorted({*range(1, 8), *COLLAPSE_DEPTHS, *self.ladder, *self.sweep})

    def residue(self, h: int) -> str:
        """Only a novel depth may enter a claim."""
        if h % self.K == 0:
            return "identity"
        return "train-residue" if h % self.K in TRAINED_DEPTHS else "novel"

    def failure_front(self, recovered: Mapping[int, float]) -> float:
        """The first of the ladder and h* that does not hold; infinite if all do."""
        return next((h for h in self.rungs if not recovered[h] >= HOLDS), float("inf"))

    def revivals(self, recovered: Mapping[int, float]) -> list[int]:
        """Ladder depths that hold beyond the front, where the phase has wrapped round."""
        front = self.failure_front(recovered)
        return [h for h in self.ladder if h > front and recovered[h] >= HOLDS]

    def looks_like_a_reducer(self, recovered: Mapping[int, float]) -> bool:
        """What a read that had learned h mod K would show. A very exact operator shows it too."""
        return all(recovered[h] >= HOLDS for h in [*self.sweep, *self.ladder])
