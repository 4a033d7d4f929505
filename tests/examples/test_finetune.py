"""`examples/finetune.py` and its benchmark, through their command lines."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import diffusers
import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file

import vidattn
from benchmarks import timing, training
from tests import ROOT
from tests.helpers import tiny_models
from tests.helpers.examples import example
from tests.helpers.processes import TORCHRUN, cpu_environment
from tests.helpers.saved_pipelines import with_text_encoder
from tests.pipelines import CASES
from vidattn.config.rules import load
from vidattn.demo import DEMO_MODEL, PROMPTS, ClipSize, DemoPipeline, new_transformer
from vidattn.training import teacher
from vidattn.training.prompts import read_prompts, split_prompts
from vidattn.training.student import Student, eased

finetune = example("finetune")
pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]

WARM_VSA = """
attention: {type: vsa, sparsity: 0.75, chunk: [1, 4, 4]}
overrides: [{steps: {first: 1}, attention: dense}]
"""


@pytest.fixture(scope="module", autouse=True)
def _on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run(*flags):
    return finetune.main([str(flag) for flag in flags])


def weights(folder):
    files = folder.rglob("*.safetensors")
    return {f"{path.relative_to(folder)} {name}": x for path in files for name, x in load_file(path).items()}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The flags of a brief run on a model of one layer, and the folder of that run."""
    folder = tmp_path_factory.mktemp("small")
    torch.manual_seed(0)
    model = new_transformer(1, 1)
    torch.nn.init.normal_(model.proj_out.weight, std=0.1)
    DemoPipeline.around(model, ClipSize(4, 32, 32)).save(folder / "model")
    (folder / "config.yaml").write_text(WARM_VSA)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS[:3]))
    flags = [f"--model={folder}/model", f"--config={folder}/config.yaml", f"--prompts={folder}/prompts.txt"]
    flags += ["--steps=3", "--train-steps=12", "--save-every=1"]
    run(*flags, "--output", folder / "out")
    return flags, folder / "out"


def test_the_defaults_bring_the_demo_model_closer_to_dense(tmp_path, monkeypatch):
    """Only the sizes are given. A frame of 9 x 16 tokens has two of the preset's blocks."""
    monkeypatch.chdir(tmp_path)
    before, after = run("--frames=1", "--height=36", "--width=64", "--steps=1", "--train-steps=20")
    assert after < 0.9 * before
    assert len(os.listdir("outputs/finetuned/teacher")) == len(PROMPTS)


@pytest.fixture(scope="module")
def wan_22(tmp_path_factory):
    with_text_encoder(CASES["wan_22"]().pipe).save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return folder


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_the_documented_lines_load_both_of_wan_22s_trained_transformers(wan_22, tmp_path, monkeypatch, full):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vidattn.training.student.RECOMPUTE_ABOVE", 0)
    Path("config.yaml").write_text(WARM_VSA)
    Path("prompts.txt").write_text("cat\ndog\n")
    flags = ["--height=64", "--width=128", "--frames=5", "--steps=4", "--arg=max_sequence_length=4", *["--full"] * full]
    before, after = run("--model", wan_22, "--config=config.yaml", "--prompts=prompts.txt", "--train-steps=6", *flags)

    pipe = diffusers.DiffusionPipeline.from_pretrained(wan_22)
    stock = {name: model.proj_out(torch.ones(64)) for name, model in teacher.named_transformers(pipe).items()}
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    lines = page.split("## Load the result")[1].split("```python\n")[1 + full].split("```")[0]
    for name in stock:
        own = lines.replace("pipe.transformer", f"pipe.{name}").replace("/transformer", f"/{name}")
        exec(own.replace("torch.bfloat16", "torch.float32"), {"pipe": pipe, "vidattn": vidattn, "torch": torch})
        assert not torch.equal(getattr(pipe, name).proj_out(torch.ones(64)), stock[name])

    losses = []
    for sample in torch.load("outputs/finetuned/teacher/held-out-0.pt")["contents"]:
        (args, kwargs), (target,) = sample["inputs"], sample["outputs"]
        vidattn.set_step(pipe, *sample["step"])
        with torch.no_grad():
            output = getattr(pipe, sample["transformer"])(*args, **kwargs)[0]
        losses.append(float((output - target).norm() / target.norm()) ** 2)
    assert len(losses) == 8 and sum(losses) / 8 == pytest.approx(after, rel=1e-5) != before
    gates = load_file("outputs/finetuned/vidattn.safetensors")
    assert len(gates) == 8 and all(x.any() for x in gates.values())
    assert not any("vsa" in name for name in weights(Path("outputs/finetuned/transformer")))


def test_the_teacher_keeps_forwards_from_the_whole_schedule_with_their_own_outputs(small):
    pipe = DemoPipeline.load(small[1].parent / "model")
    samples = teacher.record(pipe, dict(prompt=PROMPTS[0], num_frames=1, num_inference_steps=40), 0)
    steps = {sample["step"][0] for sample in samples}
    assert len(steps) == len(samples) == teacher.SAMPLES_KEPT and {step // 10 for step in steps} == {0, 1, 2, 3}
    for sample in samples:
        assert sample["inputs"][1]["timestep"] == pipe.scheduler.timesteps[sample["step"][0]]
        with torch.no_grad():
            assert torch.equal(pipe.transformer(**sample["inputs"][1])[0], sample["outputs"][0])


def test_the_sparsity_rises_to_the_configs(small, tmp_path, monkeypatch):
    kept, step = [], Student.step

    def watched(self, samples, lr):
        with vidattn.record() as calls:
            step(self, samples[:1], lr)
        kept.append(calls[0].kept)
        return 0.0

    monkeypatch.setattr(Student, "step", watched)
    (tmp_path / "bsa.yaml").write_text("attention: {type: bsa, sparsity: 93.75%, chunk: [1, 4, 4]}")
    run(*small[0], "--config", tmp_path / "bsa.yaml", "--train-steps=20", "--save-every=20", "--output", tmp_path / "o")
    assert kept == [1 / 2, 1 / 4, 1 / 8] + 17 * [1 / 16]


def test_a_default_sparsity_rises_too_and_other_rules_stay():
    others = ["dense", "tile", {"type": "bsa", "cdf_threshold": 0.5}]
    config = load({"attention": "sla", "overrides": [{"layers": [0], "attention": each} for each in others]})
    first, *rest = eased(config, 0.5).rules
    assert first.attention["sparsity"] == pytest.approx(1 - 0.1**0.5) and tuple(rest) == config.rules[1:]


@pytest.mark.parametrize("whole_files", [2, 4, 10], ids=["generating", "rising", "at full sparsity"])
def test_a_run_that_is_stopped_while_it_writes_resumes_to_the_same_weights(
    small, tmp_path, monkeypatch, capsys, whole_files
):
    (flags, expected), written, save = small, [], torch.save

    def stop_halfway(contents, file):
        if len(written) == whole_files:
            file.write(b"half")
            raise KeyboardInterrupt
        written.append(save(contents, file))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", stop_halfway)
        run(*flags, "--output", tmp_path)
    run(*flags, "--output", tmp_path)
    assert (f"resuming after step {whole_files - 3}\n" in capsys.readouterr().out) == (whole_files > 3)
    torch.testing.assert_close(weights(tmp_path), weights(expected), rtol=0, atol=0)


def test_a_checkpoint_with_adamw_alone_resumes_with_it(small, tmp_path, monkeypatch):
    """That is the form which the script wrote at 29ef0c2."""
    flags, step = [*small[0], "--save-every=7", "--output"], Student.step

    def adamw_alone(self):
        adamw = torch.optim.AdamW(self.parameters.values(), betas=(0.9, 0.99), weight_decay=0.0, fused=True)
        return {"optimizer": adamw}

    def stop_after_a_checkpoint(self, samples, lr):
        if (tmp_path / "stopped/checkpoint.pt").exists():
            raise KeyboardInterrupt
        return step(self, samples, lr)

    with monkeypatch.context() as patch:
        patch.setattr(Student, "_new_optimizers", adamw_alone)
        run(*flags, tmp_path / "unbroken")
        patch.setattr(Student, "step", stop_after_a_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            run(*flags, tmp_path / "stopped")
    run(*flags, tmp_path / "stopped")
    torch.testing.assert_close(weights(tmp_path / "stopped"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_two_processes_train_as_one_does_with_twice_the_forwards(small, tmp_path):
    command = [*TORCHRUN, finetune.__file__, *small[0], "--accumulate=1", "--output", tmp_path]
    done = subprocess.run(command, env=cpu_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(weights(tmp_path), weights(small[1]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_prompts_file_is_read_however_it_was_saved(tmp_path, encoding, end):
    prompts = ["a café, at night", "一只猫", "# 1"]
    (tmp_path / "p.txt").write_bytes(end.join(["", f"{prompts[0]} ", " \t", *prompts[1:], "", ""]).encode(encoding))
    assert read_prompts(tmp_path / "p.txt") == prompts


def test_a_file_from_notepad_is_the_same_run(small, tmp_path, capsys):
    (tmp_path / "p.txt").write_bytes("\r\n\r\n".join(PROMPTS[:3]).encode("utf-16"))
    shutil.copytree(small[1], tmp_path / "out")
    run(*small[0], "--prompts", tmp_path / "p.txt", "--output", tmp_path / "out")
    assert "resuming after step 12" in capsys.readouterr().out


def test_no_repeat_of_a_held_out_prompt_is_trained_on():
    trained, held_out = split_prompts(3 * PROMPTS)
    assert len(held_out) == 8 and sorted(trained + 3 * held_out) == sorted(3 * PROMPTS)


@pytest.mark.parametrize(
    ("flag", "contents", "message"),
    [
        ("--prompts", b"\n \n", "at least 2 different lines.* has 0"),
        ("--prompts", "a café".encode("cp1252"), "save it as UTF-8"),
        ("--prompts", b"a cat\na dog", "does not know the prompt 'a cat'"),
        ("--config", b"attention: {type: bsa, precision: 8bit}", "8bit has no gradient"),
        ("--config", b"attention: {type: cluster, reuse: 2}", "reuse is for inference"),
        ("--config", b"{attention: bsa, overrides: [{layers: [3], attention: dense}]}", "has no layer 3"),
        ("--output", b"", "is a file, not a folder"),
    ],
)
def test_a_bad_file_is_refused_before_any_generation(small, tmp_path, flag, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        run(*small[0], "--output", tmp_path / "out", flag, tmp_path / "file")
    assert not (tmp_path / "out").exists()


def test_a_run_that_cannot_work_is_refused(small, wan_22, tmp_path):
    flags, finished = small
    shutil.copytree(finished / "teacher", tmp_path / "teacher")
    for changes, message in [
        (["--output", DEMO_MODEL], "is not empty, and holds no run"),
        (["--output", finished, "--train-steps=13"], "with --train-steps 12, not 13"),
        (["--output", finished, "--config=bsa"], "with --config .*vsa.*, not .*bsa"),
        (["--seed=1"], "held-out-0.pt is from a run with --seed 0, not 1"),
        (["--config=auto"], "dense attention at this size"),
        (["--lr=1e30"], "not finite.* lower --lr"),
        (["--arg=prompt=a cat"], "come from --prompts"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*flags, "--output", tmp_path, *changes)
    with pytest.raises(ValueError, match="this model needs --prompts"):
        run("--model", wan_22)
    (tmp_path / "checkpoint.pt").write_bytes((finished / "checkpoint.pt").read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"checkpoint\.pt cannot be read"):
        run(*flags, "--output", tmp_path)


@pytest.mark.parametrize(("variant", "rank", "kernel"), [("stock", 4, None), ("vsa", None, "pytorch")])
def test_the_benchmarks_step_trains(variant, rank, kernel):
    step = training.wan_step(tiny_models.wan()[0].cpu(), variant, rank, torch.Size((1, 4, 2, 8, 16)))
    with vidattn.record() as calls:
        assert step() > step()
    assert {call.kernel for call in calls} == {kernel} - {None}


def test_the_benchmark_compares_all_three_variants(small, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    brief = training.Run(list(PROMPTS[:3]), dict(steps=1, batch=2, accumulate=1, train_steps=2), 1)
    training.compare("toy", brief, small[1].parent / "model", tmp_path)
    rows = json.loads((tmp_path / "training.json").read_text())
    assert len({row["denoising loss"] for row in rows.values()}) == len(rows) == 7
    assert [rows[f"toy: {name}, trained"]["sparsity"] for name in training.VARIANTS] == [0.5, 0.75, 0.75]
    assert Image.open(tmp_path / "training-toy.png").height > 7 * 128
