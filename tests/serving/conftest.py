import logging

import pytest
import yaml

from vidattn.serving import host


@pytest.fixture(autouse=True)
def said(caplog):
    """Gives what has been logged, as in a new process."""
    level, handlers = host.LOG.level, [*host.LOG.handlers]
    host.say.cache_clear()
    yield lambda: [record.getMessage() for record in caplog.records if record.name == "vidattn"]
    host.LOG.setLevel(level or logging.NOTSET)
    host.LOG.handlers[:] = handlers


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Sets VIDATTN_CONFIG, to a file if it is given a mapping."""

    def set_to(config):
        if isinstance(config, dict):
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
            config = tmp_path / "config.yaml"
        monkeypatch.setenv("VIDATTN_CONFIG", str(config))

    return set_to
