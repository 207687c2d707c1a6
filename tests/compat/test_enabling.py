"""`enable()` and `narrowgauge run`, mostly in fresh processes that import no framework."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import narrowgauge
from support import manual

REPORT = "import sys, transformer_engine as te; print(te.__version__, *sys.argv[1:], flush=True)"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder where another Transformer Engine is installed."""
    (tmp_path / "site/transformer_engine").mkdir(parents=True)
    (tmp_path / "site/transformer_engine/__init__.py").write_text("__version__ = 'real'")
    (tmp_path / "report.py").write_text(REPORT)
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(narrowgauge.__file__).parent.parent)])

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_nothing_is_shadowed_until_asked(python):
    assert python("-c", f"import narrowgauge.compat; {REPORT}").stdout == "real\n"
    assert python("-c", f"import narrowgauge.compat as c; c.enable(); {REPORT}; c.enable()").stdout == "2.11.0\n"


def test_the_manuals_example_builds_a_layer_of_ours():
    layer = manual.run("docs/migrating.md", "compat")["layer"]
    assert isinstance(layer, importlib.import_module("narrowgauge.torch").Linear)


def test_enabling_after_the_real_import_says_so_and_changes_nothing(python):
    program = """
import sys, transformer_engine, narrowgauge.compat
path = list(sys.path)
try:
    narrowgauge.compat.enable()
finally:
    print(sys.path == path, transformer_engine.__version__)
"""
    result = python("-c", program)
    assert result.stdout == "True real\n"
    assert "transformer_engine is already imported, from " in result.stderr


@pytest.mark.parametrize("program", [["report.py"], ["-m", "report"], [sys.executable, "report.py"]])
def test_run_passes_every_argument_on(python, program):
    arguments = ["--help", "-m", "x", "--", "--steps=3"]
    assert python("-m", "narrowgauge", "run", *program, *arguments).stdout.split() == ["2.11.0", *arguments]


def test_run_reaches_child_processes_and_gives_the_exit_status(python, tmp_path):
    (tmp_path / "parent.py").write_text("""
import multiprocessing, runpy, subprocess, sys
if __name__ == "__main__":
    subprocess.run([sys.executable, "report.py"])
    child = multiprocessing.get_context("spawn").Process(target=runpy.run_path, args=["report.py"])
    child.start()
    child.join()
    sys.exit(7)
""")
    result = python("-m", "narrowgauge", "run", "parent.py")
    assert (result.stdout, result.returncode) == ("2.11.0\n2.11.0\n", 7)


def test_run_reaches_torchruns_workers(python):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert python("-m", "narrowgauge", "run", *torchrun, "report.py").stdout.count("2.11.0") == 2


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "nothing to run"), (["-m"], "nothing to run"), (["absent.py"], "is no file")]
)
def test_run_without_a_program_says_so_in_one_line(python, arguments, message):
    result = python("-m", "narrowgauge", "run", *arguments)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("transformer-engine", "2.11.0"),
        ("transformer_engine", "2.11.0"),
        ("subquadratic-ops-torch-cu12", "0.3.1"),
        ("subquadratic-ops-torch-cu13", "0.3.1"),
        ("causal-conv1d", "1.6.1"),
    ],
)
def test_distributions_have_metadata(name, version):
    assert importlib.metadata.version(name) == version


def test_a_wheel_keeps_the_metadata_and_shadows_nothing(tmp_path, monkeypatch):
    backend = pytest.importorskip("scikit_build_core.build")
    monkeypatch.chdir(Path(__file__).parents[2])
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path), {"wheel.cmake": "false"})) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {each.name.partition("-")[0] for each in site.iterdir()} == {"narrowgauge"}
    found = importlib.metadata.distributions(path=[str(site / "narrowgauge/compat/packages")])
    assert {"transformer-engine", "subquadratic-ops-torch-cu13", "causal-conv1d"} <= {each.name for each in found}


def test_a_submodule_that_awaits_its_import_is_not_called_missing(python):
    program = "import narrowgauge.compat as c; c.enable(); import subquadratic_ops_torch as ops; ops.rearrange"
    assert "offers subquadratic_ops_torch.rearrange as a submodule. Import it first" in python("-c", program).stderr


def test_a_missing_name_says_who_speaks_and_can_still_be_probed():
    import transformer_engine

    words = r"narrowgauge serves transformer_engine here, and does not offer transformer_engine\.absent"
    with pytest.raises(AttributeError, match=words):
        _ = transformer_engine.absent
    with pytest.raises(ImportError, match=words):
        from transformer_engine import absent  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=words):
        import transformer_engine.absent
    assert not hasattr(transformer_engine, "absent")
    assert importlib.util.find_spec("transformer_engine.absent") is None
