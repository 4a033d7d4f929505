"""`vidattn bench`"""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import vidattn
from tests.helpers import oracle
from tests.helpers.documented import documented_source
from tests.helpers.oracle import ANYWHERE
from vidattn import Grid
from vidattn.cli import commands
from vidattn.cli.bench import measuring, picture
from vidattn.cli.bench.scene import scene
from vidattn.config.rules import load
from vidattn.recording.samples import Sample, save_samples
from vidattn.variants.registry import VARIANTS

TINY = "--grid", "2x8x16", "--heads", 1, "--head-size", 32
ZOO = ["SDPA", "auto", "fast", "cluster", "bsa", "bsa with fill", "topk", "tile", "radial"]
FAULTY = """import vidattn

@vidattn.register("raising")
class Raising(vidattn.Attention):
    def forward(self, q, k, v, **options):
        v.zero_()
        raise KeyError("no such table")

@vidattn.register("flat")
class Flat(vidattn.Attention):
    def forward(self, q, k, v, **options):
        return v.flatten(2)

@vidattn.register("unbuilt")
class Unbuilt(vidattn.Attention):
    def __init__(self, window: int):
        super().__init__()

@vidattn.register("scaled")
class Scaled(vidattn.Attention):
    def forward(self, q, k, v, *, layer, step, steps, scale, **options):
        return vidattn.attention(q, k, v, scale=scale).detach() * (1 + layer + step / steps)
"""


class Bench:
    """Runs the command. `lines` holds all that it printed."""

    def __init__(self, capsys):
        self.capsys, self.lines = capsys, []

    def __call__(self, *argv):
        try:
            commands.main(["bench", *map(str, argv)])
        finally:
            self.lines = self.capsys.readouterr().out.splitlines()
        return self.rows()

    def rows(self):
        return [re.split(r"\s{2,}", line) for line in self.lines[3:] if not line.startswith("Failed")]


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring, "SECONDS", 0)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    known = set(VARIANTS)
    yield Bench(capsys)
    for name in set(VARIANTS) - known:
        del VARIANTS[name]


def true_error(config, q, k, v, grid, scale=None):
    q, k, v = (x.to(ANYWHERE) for x in (q, k, v))
    video = slice(grid.start, grid.start + grid.tokens)
    exact = oracle.attention(q.double(), k.double(), v.double(), scale=scale)[:, video]
    out = vidattn.build(config)(q, k, v, grid=grid, scale=scale)[:, video]
    return ((out - exact).norm() / exact.norm()).item()


def test_with_no_config_the_default_comes_first_and_each_row_has_its_error(bench):
    """On a GPU these are the default's own kernels, in 8 bits where it picks them."""
    grid, dtype = Grid(4, 16, 16), torch.bfloat16 if ANYWHERE == "cuda" else torch.float32
    with vidattn.record() as calls:
        rows = bench("--grid", "4x16x16", "--heads", 2)
    assert "1,024 tokens" in bench.lines[0] and "synthetic scene" in bench.lines[1]
    assert bench.lines[2].split() == ["Forward,", "ms", "x", "SDPA", "Error", "Config", "Attention"]
    assert [row[3] for row in rows] == ZOO and rows[0][1] == "1.00" and all(float(row[0]) > 0 for row in rows)
    late = load("auto").rules[0].attention
    assert late.items() <= yaml.safe_load(rows[1][4]).items() and late["correction"] and late["precision"] == "auto"
    assert {call.variant for call in calls} >= {"dense", "cluster", "bsa"}

    errors = {row[3]: float(row[2]) for row in rows}
    tensors = scene(grid, 1, 2, 128, dtype, torch.device(ANYWHERE))[:3]
    for name, config in (("auto", late), ("bsa", {"type": "bsa"})):
        assert errors[name] == pytest.approx(true_error(config, *tensors, grid), abs=2e-4)
        assert errors["SDPA"] < 0.01 < errors[name] < 0.6
    # On random inputs, the error would exceed the output.
    assert true_error({"type": "bsa"}, *oracle.inputs(ANYWHERE, grid.tokens, size=128, dtype=dtype), grid) > 1


@pytest.mark.no_gpu
def test_an_imported_variant_stands_beside_the_zoo_and_in_the_plot(bench):
    Path("risky.py").write_text(documented_source())
    Path("my.yaml").write_text("{type: risky, power: 0.5}")
    rows = bench("--import", "risky.py", "my.yaml", "--plot", "plot.png", *TINY)
    assert [row[3] for row in rows] == [*ZOO, "my.yaml"]
    assert yaml.safe_load(rows[-1][4]) == {"type": "risky", "sparsity": 0.875, "power": 0.5}
    assert 0 < float(rows[-1][2]) < 1 and Image.open("plot.png").width > picture.WIDTH


@pytest.mark.no_gpu
def test_the_plot_puts_each_point_at_its_time_and_error(bench, monkeypatch):
    times = iter([0.012, 0.003])
    monkeypatch.setattr(measuring, "_median", lambda *_: next(times))
    error = float(bench("bsa", "--plot", "plot.png", *TINY)[1][2])
    y, x = np.nonzero((np.array(Image.open("plot.png")) == picture.BLUES[1]).all(2))
    left = x < picture.LEFT + picture.WIDTH / 2
    height = picture.HEIGHT * (1 - error / picture._ticks(error)[-1])
    assert (x[left].mean() - picture.LEFT, y[left].mean() - picture.TOP) == pytest.approx((225, height), abs=2)
    assert (x[~left].mean() - picture.LEFT, y[~left].mean() - picture.TOP) == pytest.approx((900, 360), abs=2)


@pytest.mark.no_gpu
def test_a_failure_loses_no_other_row_or_pass(bench, monkeypatch):
    monkeypatch.setattr("vidattn.cli.bench.entrants.ZOO", [("bsa", "bsa")])
    Path("mine.py").write_text(FAULTY)
    with pytest.raises(SystemExit, match=r"^error: 4 of 6 rows failed$"):
        bench("--import", "mine.py", "--backward", "--plot", "plot.png", "--dtype", "fp32", *TINY)
    dense, bsa, *failed, scaled = bench.rows()
    assert float(dense[4]) == 0 < float(bsa[4]) and all(
        row[:5] == ["failed", "-", "failed", "-", "-"] for row in failed
    )
    assert float(scaled[0]) > 0 and scaled[2:5] == ["failed", "-", "0.8000"]  # step 40 of 50
    causes = "'no such table' (mine.py, line 7)", "shape [1, 256, 1, 32], got [1, 256, 32]", "window", "require grad"
    assert all(cause in line for cause, line in zip(causes, bench.lines[-4:], strict=True))
    assert Path("plot.png").is_file()


@pytest.mark.no_gpu
def test_saved_calls_bring_their_grid_scale_layer_and_step(bench, monkeypatch):
    monkeypatch.setattr("vidattn.cli.bench.entrants.ZOO", [("bsa", "bsa")])
    grid, tensors = Grid(2, 8, 16, start=7), oracle.inputs("cpu", 270, size=16, key_heads=1, dtype=torch.float32)
    save_samples("qkv.safetensors", [Sample(*tensors, grid, 1, 2, 4), Sample(*tensors, grid, 3, 0, 4, scale=0.7)])
    Path("mine.py").write_text(FAULTY)
    Path("my.yaml").write_text("type: scaled")
    _, bsa, scaled = bench("--qkv", "qkv.safetensors", "--import", "mine.py", "my.yaml")
    assert "2 saved calls, from layers [1, 3] and steps [0, 2]" in bench.lines[1]
    expected = sum(true_error({"type": "bsa"}, *tensors, grid, scale) for scale in (None, 0.7)) / 2
    assert [float(bsa[2]), float(scaled[2])] == pytest.approx([expected, (1.5 + 3) / 2], abs=2e-4)
    bench("--qkv", "qkv.safetensors", "--dtype", "fp16", "dense")
    assert "fp16, batch 1, grid 2x8x16 (270 tokens), 2 heads of 16" in bench.lines[0]


def test_it_fills_in_the_sizes_of_variants_with_parameters(bench):
    rows = bench("fastwan", "turbowan", "--backward", "--batch", 2, *TINY)
    assert [yaml.safe_load(row[6])["type"] for row in rows] == ["dense", "vsa", "sla"]


@pytest.mark.no_gpu
def test_it_divides_sdpas_time_by_each_variants_both_ways(bench, monkeypatch):
    times = iter([0.008, 0.024, 0.002, 0.012])
    monkeypatch.setattr(measuring, "_median", lambda *_: next(times))
    rows = bench("bsa-warmup", "bsa", "--backward", *TINY)
    assert [row[:4] for row in rows] == [["8.000", "1.00", "24.000", "1.00"], ["2.000", "4.00", "12.000", "2.00"]]


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--import", "absent.py"], "a Python file that exists, got absent.py"),
        (["--import", "my.yaml"], "a Python file that exists, got my.yaml"),
        (["--import", "broken.py"], r"cannot be imported: NameError: .* \(broken.py, line 2\)"),
        (["--import", "empty.py"], "empty.py registers no variant"),
        (["my.yaml"], "unknown type 'mine'"),
        (["--qkv", "my.yaml"], "is not a file of q, k and v"),
        (["--qkv", "my.yaml", "--heads", 2], "leave out --heads"),
        (["--plot", "absent/plot.png"], "in a folder that exists"),
        (["--plot", "plot.txt"], r"must name a \.png file"),
    ],
)
def test_wrong_input_gives_one_line_before_any_timing(bench, argv, message):
    for name, text in {"my.yaml": "type: mine", "broken.py": "x = 1\ny = z", "empty.py": ""}.items():
        Path(name).write_text(text)
    with pytest.raises(SystemExit, match=f"^error: .*{message}[^\n]*$"):
        bench(*argv)
    assert not bench.lines
