"""Starts `sglang serve` as the manual does, with its warm-up, and asks it for a video."""

import contextlib
import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from tests import ROOT
from tests.serving.engines import models
from tests.serving.engines.launch import engine_environment, engine_python

HOST = "127.0.0.1"


def documented_command(model: Path) -> list[str]:
    """Returns the manual's command, for this model and two ranks."""
    page = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^VIDATTN_CONFIG=auto (sglang serve .*)", page, re.MULTILINE)
    program, *words = shlex.split(re.sub(r" \d+\b", " 2", line))
    words[words.index("--model-path") + 1] = str(model)
    return [str(Path(engine_python()).with_name(program)), *words]


@contextlib.contextmanager
def serving(command: list[str], config: Path, log: Path) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls the server, and tries again until that is up."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as file:
        options: dict[str, Any] = dict(cwd=log.parent, env=engine_environment(config), stdout=file, stderr=file)
        server = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], start_new_session=True, **options)
    deadline = time.monotonic() + 600

    def call(path: str, body: Any = None) -> Any:
        while server.poll() is None and time.monotonic() < deadline:
            time.sleep(1)
            connection = http.client.HTTPConnection(HOST, port, timeout=600)
            with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
                method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, path, data, {"Content-Type": "application/json"})
                if (response := connection.getresponse()).status != http.client.SERVICE_UNAVAILABLE:
                    return json.load(response)
        raise RuntimeError(log.read_text())

    try:
        yield call
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_manuals_command_serves_a_sparse_video(tmp_path: Path) -> None:
    models.wan_pipeline().save_pretrained(model := tmp_path / "Wan2.1-T2V-14B-Diffusers")
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump({"preset": "auto", "min_tokens": 0}))
    command = [*documented_command(model), "--warmup-resolutions", "128x128"]
    # In 16 bits, the engine's exchange needs sglang-kernel's CPU build.
    command += ["--dit-precision", "fp32", "--text-encoder-precisions", "fp32"]
    request = dict(prompt=models.PROMPT, size="176x144", num_frames=17, num_inference_steps=models.STEPS)
    with serving(command, config, log := tmp_path / "log") as call:
        job = call("/v1/videos", request)
        while job["status"] not in ("completed", "failed"):
            job = call(f"/v1/videos/{job['id']}")
    printed = log.read_text()
    assert job["status"] == "completed", printed
    assert Path(job["file_path"]).stat().st_size > 0
    assert printed.count("vidattn runs cluster") == 2 and not re.search("vidattn (leaves|cannot)", printed)
