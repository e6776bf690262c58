import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from statelab.cli.fit import curves, fit
from statelab.launch.errors import InputError
from statelab.launch.workdir.seals import SealError

DEPTHS = np.repeat([1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 1233], 2)
VALUES = 2 * (1 + (DEPTHS - 1) / 6) ** 1.5 * np.random.default_rng(0).lognormal(0, 0.01, 24)
ROWS = [f"{depth},{value:.4f}\n" for depth, value in zip(DEPTHS, VALUES, strict=True)]
CLEAN = "depth,value\n" + "".join(ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "curve.csv"


@pytest.fixture
def run(file):
    def run(content, *options, as_json=True):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = ["--json", "--no-plot"] if as_json else []
        result = CliRunner().invoke(fit, [str(file), *flags, *options], catch_exceptions=False)
        return json.loads(result.stdout) if as_json else result.stdout

    return run


def test_a_table_gives_its_law(run):
    (found,) = run(CLEAN, "--gamma", "0.5", "0.45", "0.55")["curves"]
    assert found["tied"] == ["shifted-power"]
    beta = found["coupling"]["beta"]
    assert 0.3 < beta["low"] < 1 / 3 < beta["high"] < 0.36
    assert found["coupling"]["ceiling"]["label"] == "holds"


@pytest.mark.parametrize(
    "saved",
    [
        GERMAN,
        GERMAN.replace("1233", "1.233"),
        GERMAN.replace(";", "\t").encode("utf-16"),
        f"Größe, März 2026;\n\n{GERMAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        GERMAN.replace(";", ";   "),
        CLEAN.replace(",", " | "),
        "Results; run 7\nExported,2026-01-02\nWindow,1,1233\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n").replace("\n5,", "\n,\n5,"),
        CLEAN.replace("depth,value", " DEPTH , Value (points)"),
        CLEAN.replace("depth,value", "Rounds,Elo"),
        "depth,value\n" + "".join(reversed(ROWS)),
        "# " + CLEAN.replace(",", "   "),
        "".join(ROWS),
        CLEAN.replace("value", "2024"),
        "model,depth,value\n" + "".join(f"net-{i},{row}" for i, row in enumerate(ROWS)),
        "id,depth,value\n" + "".join(f"#{i},{row}" for i, row in enumerate(ROWS)),
        "statistic,depth,value\n" + "".join(f"mean,{row}" for row in ROWS),
        "".join(f'"{y}","{x}"\n' for x, y in (row.split(",") for row in CLEAN.split())),
    ],
    ids=lambda saved: repr(saved[:24]),
)
def test_a_table_as_people_save_it_gives_the_clean_result(run, saved):
    assert run(saved)["curves"] == run(CLEAN)["curves"]


def test_a_short_power_law_keeps_its_beta(run):
    noise = np.random.default_rng(0).lognormal(0, 0.03, 8)
    table = "".join(f"{R},{2 * R**2 * e}\n" for R, e in enumerate(noise, 1))
    printed = run(table, "--no-plot", as_json=False)
    assert "Best: power" in printed and "no constant β" not in printed


def test_lines_that_are_left_out_are_named(run):
    found = run(CLEAN + "2000,NA\n3000,\nSource: me,\n")
    assert found["curves"] == run(CLEAN)["curves"]
    assert found["notes"] == [
        "Left out, with no value: line 26, 27.",
        "Left out, with no depth: line 28.",
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("depth\tvalue\n1\t900\n2\t1,200\n", [], "line 3: '1,200' could be 1200 or 1.2"),
        ("depth;value\n1;0,5\n2;0.7\n", [], "'0.7' on line 3 and '0,5' on line 2"),
        (CLEAN + "2000,7,5\n", [], "line 26 has more cells"),
        (CLEAN + "2000,about 7\n", [], "line 26: 'about 7' is not a finite number"),
        (CLEAN + "2000,1e999\n", [], "line 26: '1e999' is not a finite number"),
        ("depth,a,b\n1,2,3\n", [], "give --y, from: depth, a, b"),
        ("depth,error,loss\n1,2,3\n", [], "'error' and 'loss' could each be --y"),
        ("depth,mean,error\n1,2,3\n", [], "uncertainty of a mean; give --y"),
        (CLEAN + "10⁴,7\n", [], r"line 26: '10\^4' is not a finite number"),
        (CLEAN + CLEAN, [], "line 26 repeats the header"),
        (CLEAN, ["--complement"], "needs values up to 1"),
        (CLEAN, ["--y", "valu"], "did you mean 'value'"),
        (CLEAN, ["--x", "value", "--y", "value"], "two roles"),
        ("depth,value\n1,2\n2,3\n3,5\n", [], "too few points"),
        (CLEAN, ["--seal-before", "2"], "before depth 2: too few points"),
        (CLEAN, ["--family", "power"], "needs --seal-before"),
        (CLEAN + "-1,1\n", ["--seal-before", "50", "--family", "power"], "has depth -1"),
        (CLEAN, ["--ignore", "colour"], "unknown column 'colour'"),
        ("depth,value,K,k\n1,2,3,4\n", ["--group", "k (x)"], "'K' and 'k' could each be"),
        (CLEAN, ["--gamma", "1", "0.5", "2"], "γ must lie in"),
        (CLEAN, ["--gamma", "0.5", "0.4", "0.6", "--observable", "error"], "needs a capability"),
        (b"PK\3\4" + bytes(range(256)), [], "is not text"),
        ("", [], "has no columns"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_input_is_named_and_leaves_nothing(run, file, content, options, message):
    with pytest.raises(InputError, match=message):
        run(content, *options)
    assert list(file.parent.iterdir()) == [file]


def test_limits_and_the_decimal_option(run, file, monkeypatch):
    file.write_text("depth\tvalue\n1\t900\n2\t1,200\n")
    for mark, value in {".": 1200, ",": 1.2}.items():
        assert curves.read_curves(str(file), {"x": None}, mark).curves[""].values[1] == value
    monkeypatch.setattr(curves, "MAX_ROWS", 10)
    with pytest.raises(InputError, match="24 rows; the limit is 10"):
        run(CLEAN)


def test_groups_are_fitted_apart_and_seeds_together(run):
    lines = [f"{model},{i % 2},{row}" for model in "ab" for i, row in enumerate(ROWS)]
    found = run("Model,Seed,depth,value\n" + "".join(lines) + "c,0,1,1\n")["curves"]
    assert [(c["group"], c["seeds"], c.get("best")) for c in found] == [
        ("Model=a", 2, "shifted-power"),
        ("Model=b", 2, "shifted-power"),
        ("Model=c", 1, None),
    ]
    assert "too few points" in found[2]["not_computed"]["ranking"]


def test_tidy_results_split_by_conditions_but_not_by_labels_of_depth(run):
    lines = [
        f"ncr,{i % 2},{K},{metric},{value},{depth},{depth % 2},{read}\n"
        for K in (8, 12)
        for metric, read in (("cos", ""), ("seconds", "fast"), ("seconds", "loop"))
        for i, (depth, value) in enumerate(zip(DEPTHS, VALUES, strict=True))
    ]
    table = "arm,seed,K,metric,value,h,residue,read\nncr,0,8,parameters,9,,,\n" + "".join(lines)
    assert [c["group"] for c in run(table)["curves"]] == ["arm=ncr, K=12", "arm=ncr, K=8"]
    assert [c["rows"] for c in run(table, "--y", "seconds")["curves"]] == [24] * 4


STEPS = range(1, 13)
LAWS = {"loss": lambda step: 8 * step**-0.5, "accuracy": lambda step: 0.1 * step**0.3}


def logged(header, loss, accuracy, steps=(STEPS, STEPS)):
    """Both laws in one table, with these labels before each one's step and value."""
    parts = zip((loss, accuracy), LAWS.values(), steps, strict=True)
    rows = (f"{label},{step},{law(step)}\n" for label, law, at in parts for step in at)
    return f"{header},step,value\n" + "".join(rows)


def exponents(found):
    return {
        curve["group"]: round(fit["parameters"]["alpha"]["value"], 6)
        for curve in found["curves"]
        for fit in curve["ranking"]
        if fit["family"] == "power"
    }


def test_tensorboards_tags_are_curves_with_their_own_observables(run):
    table = logged("run,tag", "train,loss", "train,accuracy")
    found = run(table)
    assert exponents(found) == {"tag=accuracy": 0.3, "tag=loss": -0.5}
    accuracy, loss = found["curves"]
    assert "coupling" in accuracy and "suppression" not in accuracy and "coupling" not in loss
    assert loss["suppression"]["regression"] == pytest.approx(0.5)
    assert exponents(run(table, "--y", "loss")) == {"tag=loss": -0.5}


@pytest.mark.parametrize("steps", [(STEPS, STEPS), (STEPS, range(13, 25))], ids=["same", "later"])
@pytest.mark.parametrize(
    ("header", "first", "second", "groups"),
    [
        ("colour", "red", "blue", ["colour=red", "colour=blue"]),
        ("lr", "0.1", "0.01", ["lr=0.1", "lr=0.01"]),
        ("", "a", "b", ["=a", "=b"]),
        ("change", "", "wider", ["change=", "change=wider"]),
        ("model", "K", "k", ["model=K", "model=k"]),
        ("K,k", "8,1", "8,2", ["k=1", "k=2"]),
        ("arm,model", "a,x", "a,y", ["arm=a, model=x", "arm=a, model=y"]),
        ("seed,K", "0,8", "1,16", ["K=8", "K=16"]),
        ("run", "train", "eval", ["run=train", "run=eval"]),
        ("run", "lr3/seed0", "lr4/seed1", ["run=lr3/seed0", "run=lr4/seed1"]),
    ],
)
def test_any_column_of_labels_tells_curves_apart(run, header, first, second, groups, steps):
    found = run(logged(header, first, second, steps))
    assert exponents(found) == dict(zip(groups, (-0.5, 0.3), strict=True))


def test_options_name_columns_by_their_case_and_hide_no_other(run):
    table = logged("K,k", "8,1", "8,2")
    assert exponents(run(table, "--group", "K")) == {"K=8, k=1": -0.5, "K=8, k=2": 0.3}
    for option, seeds in {"--seed": 2, "--ignore": 1}.items():
        assert [(c["rows"], c["seeds"]) for c in run(table, option, "k")["curves"]] == [(24, seeds)]
    metrics = logged("metric", "K", "k")
    assert [exponents(run(metrics, "--y", name)) for name in "Kk"] == [{"": -0.5}, {"": 0.3}]


def test_curves_that_differ_in_case_have_their_own_forecasts(run):
    found = run(logged("model", "K", "k"), "--seal-before", "9")["curves"]
    assert [c["forecast"]["predicted"] for c in found] == pytest.approx([-0.5, 0.3])


@pytest.mark.parametrize(
    ("name", "label"),
    [("run", "{}"), ("Run", "run_{}"), ("run", "net/seed{}"), ("trial", "t{}"), ("rng_seed", "{}")],
)
def test_seeds_are_pooled(run, name, label):
    rows = (f"{label.format(i % 2)},{row}" for i, row in enumerate(ROWS))
    (found,) = run(f"{name},depth,value\n" + "".join(rows))["curves"]
    assert (found["rows"], found["seeds"]) == (24, 2)


def test_clocks_measurements_and_remarks_split_nothing(run):
    rows = (
        f"{1.7e9 + i},{i // 6},{min(i // 2, 3)},{'restart' * (i == 5)},{row}"
        for i, row in enumerate(ROWS)
    )
    found = run("wall_time,epoch,norm,note,depth,value\n" + "".join(rows))
    assert found["curves"] == run(CLEAN)["curves"]
    assert found["notes"] == ["Columns not used: wall_time, epoch, norm, note."]


@pytest.mark.parametrize("start", ["11.2", "0", "inf"])
def test_a_curve_from_step_0_keeps_its_power_law(run, start):
    table = f"step,loss\n0,{start}\n" + "".join(f"{s},{LAWS['loss'](s)}\n" for s in STEPS)
    found = run(table)
    assert exponents(found) == {"": -0.5}
    assert found["curves"][0]["suppression"]["regression"] == pytest.approx(0.5)
    said = "no value: line 2" if start == "inf" else "Left out: step 0, where"
    assert said in run(table, "--no-plot", as_json=False)


def test_step_0_is_left_out_of_a_forecast_but_sealed(run):
    (found,) = run(CLEAN + "0,1\n", "--seal-before", "50")["curves"]
    assert found["forecast"]["label"] == "supported"
    with pytest.raises(SealError, match="other rows"):
        run(CLEAN + "0,2\n", "--seal-before", "50")


def test_three_error_rates_give_the_published_exponents_and_no_beta(run):
    points = {743.11: 5, 793.63: 4, 1765.41: 3}
    table = "tokens,accuracy\n" + "".join(f"{t},{1 - wrong / 54}\n" for t, wrong in points.items())
    (found,) = run(table, "--complement")["curves"]
    exponents = found["suppression"]["endpoint"], found["suppression"]["regression"]
    assert exponents == pytest.approx((0.5904, 0.4932), abs=1e-4)
    assert "coupling" not in found


def test_a_forecast_is_sealed_before_its_data_exist_and_then_holds(run, file):
    early, options = "depth,value\n" + "".join(ROWS[:16]), ["--seal-before", "50"]
    first = run(early, *options)
    assert first["curves"][0]["forecast"]["label"] == "not evaluable"
    seal = file.parent / "curve.seal-50.json"
    sealed = seal.read_text()

    assert run(GERMAN, *options)["curves"][0]["forecast"]["label"] == "supported"
    flat = run(early + "55,50\n89,51\n144,50\n233,52\n", *options)
    assert flat["curves"][0]["forecast"]["label"] == "refuted"
    assert flat["seal"] == first["seal"] | {"new": False}

    with pytest.raises(SealError, match=r"sealed with --tolerance 0\.1"):
        run(CLEAN, *options, "--tolerance", "2")
    with pytest.raises(SealError, match="other rows before depth 50"):
        run(CLEAN + "4,3\n", *options)
    assert seal.read_text() == sealed
    seal.write_text(sealed.replace('"tolerance": 0.1', '"tolerance": 2.0'))
    with pytest.raises(SealError, match="edited"):
        run(CLEAN, *options)


def test_text_and_figure_keep_names_as_text_and_replace_only_their_own(run, file):
    table = CLEAN.replace("value", r"[bold]$\oops$")
    for _ in range(2):
        text = run(table, "--seal-before", "50", as_json=False)
    assert r"[bold]$\oops$ against depth" in text
    assert "Forecast by shifted-power: supported" in text
    figure = file.with_suffix(".fit.png")
    assert figure.read_bytes().startswith(b"\x89PNG")
    figure.write_text("mine")
    with pytest.raises(InputError, match="was not drawn by"):
        run(table, as_json=False)
    assert figure.read_text() == "mine"


def test_the_command_loads_neither_jax_nor_pandas():
    code = "import sys, statelab.cli.fit.steps; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "pandas", "matplotlib", "scipy.stats"} & set(loaded)
