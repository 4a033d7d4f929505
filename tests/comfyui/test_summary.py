"""The line after a run."""

import logging
import re
import statistics

import pytest
import torch

import vidattn
from tests.comfyui.nodes import patched
from tests.helpers.comfyui_host import DIM, HEADS, LAYERS, Patcher, attention, schedule
from tests.helpers.host_sync import no_host_sync
from vidattn.comfyui import summary

SHAPE = 1, 4, 8, 16, 16


@pytest.fixture(autouse=True)
def lines(caplog):
    caplog.set_level(logging.INFO, "vidattn")


@pytest.mark.no_gpu
def test_each_run_has_one_line_with_its_counts(caplog):
    model = patched(
        Patcher(),
        "attention: {type: bsa, sparsity: 75%, chunk: 1x8x8}\noverrides: [{steps: {first: 1}, attention: dense}]",
    )
    model.sample(schedule(3), shape=SHAPE), model.sample(schedule(3), shape=SHAPE)
    line = (
        "vidattn ran bsa in 6 of 9 self-attention calls, and skipped about 50% of all query-key pairs. "
        "ComfyUI ran 3 that the config leaves dense (512 tokens)."
    )
    assert caplog.messages == [line, line]


@pytest.mark.no_gpu
def test_the_default_says_that_a_short_video_skipped_nothing(caplog):
    patched(Patcher()).sample(schedule(2), passes=[{}, {}])
    (line,) = caplog.messages
    assert line.startswith("vidattn ran none of 12 self-attention calls, and skipped nothing.")


@pytest.mark.no_gpu
def test_the_share_is_that_of_all_calls_though_only_a_few_are_counted(caplog, monkeypatch):
    opened = []
    monkeypatch.setattr(summary, "record", lambda: opened.append(None) or vidattn.record())
    with vidattn.record() as recorded:
        patched(Patcher(), min_tokens=0).sample(schedule(10), passes=[{}, {}], shape=SHAPE, after=40)
    skipped = 1 - statistics.fmean(call.kept for call in recorded if call.side is None)
    share = re.fullmatch(
        r"vidattn ran cluster in 60 of 60 .* about (\d+)% of all query-key pairs\.", caplog.messages[0]
    )
    assert abs(int(share[1]) - 100 * skipped) <= 1
    assert len(opened) == 3 * LAYERS  # one for each stage of the warm-up


@pytest.mark.gpu
def test_counting_never_waits_for_the_gpu(caplog):
    def attend(q, k, v, options):
        q, k, v = (x.repeat(1, 1, HEADS * 128 // DIM).to("cuda", torch.bfloat16) for x in (q, k, v))
        with guard():
            out = attention(q, k, v, HEADS, transformer_options=options)
        return out[..., :DIM].float().cpu()

    model = patched(Patcher(), min_tokens=0)
    for block in model.model.blocks:
        block.self_attn.attend = attend
    for guard in (torch.no_grad, no_host_sync):  # noqa: B007  # The first run builds the plans.
        model.sample(schedule(4), passes=[{}, {}], shape=(1, 4, 8, 32, 32))
    first, second = caplog.messages
    assert first == second and re.search(r"cluster.* in 24 of 24 .* about [5-8]\d%", second)
