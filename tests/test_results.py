"""The docs' tables come from the committed rows, and a command makes both."""

import re

import pandas as pd
import pytest

from benchmarks import quotes, results

ENTRIES = results.entries()


@pytest.mark.parametrize("name", ENTRIES)
def test_the_page_shows_the_committed_rows_and_valid_commands(name):
    page, entry = (results.DOCS / "results.md").read_text(), ENTRIES[name]
    (block,) = re.findall(f"(?s)<!-- {name} -->.*?<!-- end -->", page)
    assert re.findall(r"^statelab run (.*)", block, re.MULTILINE) == entry["runs"]
    assert all(results.plan_of(run).workdir.startswith("runs/") for run in entry["runs"])
    assert results.differences(entry["runs"]) in block
    rows = pd.read_csv(results.DOCS / f"results/{name}.csv")
    assert all(results.pivot(rows, **spec) in block for spec in entry.get("tables", ()))
    for quote in entry.get("quotes", ()):
        text = (results.DOCS / quote["page"]).read_text()
        assert quotes.requoted(text, rows, quote["text"], quote["figures"]) == text


def test_a_quoted_figure_is_rewritten_across_a_line_break():
    rows = pd.DataFrame({"h": [1, 1, 2], "value": [0.5, 1, 0.25]})
    figures = [
        {"where": "h == 1", "over": "h == 2", "style": ".0f"},
        {"where": "h > 0", "of": "hold"},
    ]
    page = quotes.requoted(
        "It is 26.5×\n  as fast on 9 of 9.", rows, "is {}× as fast on {}.", figures
    )
    assert page == "It is 3×\n  as fast on 1 of 3."
    with pytest.raises(ValueError, match="0 sentences"):
        quotes.requoted("It is gone.", rows, "is {}×", figures[:1])


def test_a_dead_seed_stays_in_a_table():
    rows = pd.DataFrame({"arm": "a", "N": [1, 1, 2000, 2000], "value": [0.5, 1, 0.25, None]})
    table = results.pivot(rows, "Error", "N > 0", "arm", "N", of="mean")
    assert table == "| Error | 1 | 2,000 |\n| --- | --- | --- |\n| `a` | 0.750 | nan |"


def test_regenerating_replaces_one_block_and_writes_its_rows_and_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("results", "figures"):
        (tmp_path / folder).mkdir()
    (tmp_path / "results/runs.toml").write_text(
        '[built]\nruns = ["construction --preset smoke --seeds 0"]\n'
        'metrics = ["state_bytes"]\nfigures = { held = "memory" }'
    )
    page = tmp_path / "results.md"
    page.write_text("Before\n<!-- built -->\nstale\n<!-- end -->\n<!-- other -->\n<!-- end -->")
    results.regenerate("built", tmp_path)
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("<!-- other -->\n<!-- end -->")
    assert "(Exact) | met (Supported) |" in text and "stale" not in text
    assert pd.read_csv(tmp_path / "results/built.csv")["value"].tolist() == [100, 100]
    assert (tmp_path / "figures/held.png").read_bytes().startswith(b"\x89PNG")
