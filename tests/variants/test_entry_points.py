"""Variants that installed packages add."""

import json
import sys

import pytest

import vidattn
from vidattn import ConfigError
from vidattn.cli import commands
from vidattn.variants.registry import VARIANTS

SOURCE = '''
import vidattn

{decorator}
class Mine(vidattn.Attention):
    """Does it my way."""

    def __init__(self, share: float = 0.5):
        super().__init__()
        self.share = share
'''
PLAIN = SOURCE.format(decorator="")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a package as pip would. Its one module has its name, with `_` for `-`."""
    before, modules = dict(VARIANTS), []

    def install(package, name, source=PLAIN, attribute="Mine"):
        modules.append(module := package.replace("-", "_"))
        (info := tmp_path / package / f"{module}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[vidattn.variants]\n{name} = {module}:{attribute}\n")
        (info.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    yield install
    VARIANTS.clear()
    VARIANTS.update(before)
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize("decorator", ["", '@vidattn.register("mine")'])
def test_a_package_is_imported_when_a_config_names_it(install, decorator):
    install("my-package", "Mine", SOURCE.format(decorator=decorator))
    install("other-package", "other")
    vidattn.build({"type": "bsa"})
    assert "my_package" not in sys.modules
    assert vidattn.build({"type": "MINE", "share": "25%"}).share == 0.25
    assert "other_package" not in sys.modules
    with pytest.raises(ConfigError, match="Did you mean 'other'"):
        vidattn.build({"type": "ohter"})


def test_a_package_may_be_imported_first_and_register_itself(install):
    install("my-package", "mine", SOURCE.format(decorator='@vidattn.register("mine")'))
    assert __import__("my_package").Mine is type(vidattn.build({"type": "mine"}))


def test_the_command_knows_it(install, capsys, tmp_path):
    install("my-package", "mine")
    (tmp_path / "my.yaml").write_text("attention: mine")
    commands.main(["check", str(tmp_path / "my.yaml")])
    assert "{type: mine, share: 0.5}" in capsys.readouterr().out
    del VARIANTS["mine"]
    commands.main(["list", "variants"])
    assert "Does it my way." in capsys.readouterr().out
    del VARIANTS["mine"]
    commands.main(["schema"])
    assert "mine" in json.loads(capsys.readouterr().out)["definitions"]["type"]["anyOf"][0]["enum"]


@pytest.mark.parametrize(
    ("source", "attribute", "cause"),
    [
        ("import absent_module", "Mine", "No module named 'absent_module'"),
        ("raise RuntimeError('no driver')", "Mine", "RuntimeError: no driver"),
        (PLAIN, "Yours", "has no attribute 'Yours'"),
        ("Mine = 3", "Mine", "must be a subclass"),
    ],
)
def test_a_broken_package_is_named_and_stops_no_other(install, capsys, source, attribute, cause):
    install("broken-package", "broken", source, attribute)
    install("my-package", "mine")
    with pytest.raises(ImportError, match=f"'broken' of the package broken-package .*{cause}"):
        vidattn.build({"type": "broken"})
    with pytest.raises(ConfigError, match="Did you mean 'dense'"):
        vidattn.build({"type": "desne"})
    commands.main(["list", "variants"])
    out, err = capsys.readouterr()
    assert {"bsa", "mine"} <= {line.split()[0] for line in out.splitlines()}
    assert err.startswith("warning: the variant 'broken' of the package broken-package") and err.count("\n") == 1


def test_a_name_belongs_to_one_package(install, capsys):
    for package, name in (("first", "mine"), ("second", "mine"), ("third", "bsa")):
        install(f"{package}-package", name)
    with pytest.raises(ImportError, match="first-package and second-package each add a variant 'mine'"):
        vidattn.build({"type": "mine"})
    commands.main(["list", "variants"])
    assert "third-package" in capsys.readouterr().err
    assert type(vidattn.build({"type": "bsa"})) is vidattn.variants.BlockSparse
