import json
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from ssm_hybrid.access import Access, Layer
from ssm_hybrid.access.census import census, null_shares


def model(global_layers, layers, architecture="one"):
    return Access(architecture, [Layer(token_bytes=2 * (i < global_layers)) for i in range(layers)])


def test_the_published_enrichments_follow_from_the_published_counts():
    """Any 61 hybrids that span [1/32, 1/2] with 35 in the band give the paper's figures."""
    found = census([model(1, 32), *[model(1, 2)] * 25, *[model(1, 8)] * 35])["enrichment"]
    values = [null["value"] for null in found.values()]
    assert values == pytest.approx([3.4, 2.35, 3.3, 1.45], abs=0.05)
    # The ends move in steps of one model, which is 0.1× here.
    assert found["uniform"]["interval"] == pytest.approx([2.7, 4.1], abs=0.15)
    assert found["log-uniform"]["interval"] == pytest.approx([1.1, 1.7], abs=0.1)
    exact = np.array(stats.binom.interval(0.95, 61, 35 / 61)) / 61 * 6
    assert found["uniform"]["interval"] == pytest.approx(exact, abs=0.1)


def test_the_band_is_inclusive_and_pure_models_stay_out():
    found = census([model(*x) for x in [(0, 4), (4, 4), (3, 36), (12, 48), (1, 13), (26, 100)]])
    assert (found["models"], found["hybrids"], found["in_band"]["count"]) == (6, 4, 2)
    assert found["rho"]["counts"] == {"1/13": 1, "1/12": 1, "1/4": 1, "13/50": 1}
    assert found["rho"]["sd"] == pytest.approx(np.std([1 / 13, 1 / 12, 0.25, 0.26]))
    assert census([model(0, 4), model(4, 4)]) is None


def test_many_sizes_of_few_architectures_prove_little():
    band = census([*[model(1, 8, "a")] * 30, *[model(1, 2, "b")] * 30])["in_band"]
    assert band["interval"] == pytest.approx([0.38, 0.62], abs=0.02)
    assert band["interval_by_architecture"] == [0, 1]


def test_the_log_uniform_null_is_clipped_to_the_observed_range():
    drawn = stats.loguniform(1 / 8, 1 / 2)
    assert null_shares(Fraction(1, 8), Fraction(1, 2))["log-uniform"] == pytest.approx(
        drawn.cdf(1 / 4)
    )
    for rhos in ([(1, 8)], [(1, 3), (1, 2)]):
        found = census([model(*rho) for rho in rhos])
        assert found["enrichment"]["log-uniform"]["value"] is None
        json.dumps(found, allow_nan=False)
