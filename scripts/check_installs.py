"""Installs narrowgauge as a user would, in clean environments outside the checkout, and trains a few steps in each.

python scripts/check_installs.py PYTHON TORCH_REQUIREMENT SOURCE...

A source is what pip takes: a wheel, an sdist or a git URL. None sees nvcc, and a wheel sees no compiler at all.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEEL_LIMIT = 20 * 10**6
STEPS = 3


def environment_for(folder: Path, *, compiles: bool) -> dict[str, str]:
    hidden = {"PYTHONPATH", "CUDA_HOME", "CUDA_PATH", "CMAKE_ARGS", "LD_LIBRARY_PATH", "NARROWGAUGE_LIBRARY_PATH"}
    tools = [path for path in os.get_exec_path() if compiles and not shutil.which("nvcc", path=path)]
    return {name: value for name, value in os.environ.items() if name not in hidden} | {
        "PATH": os.pathsep.join([str(folder / "venv" / "bin"), *tools]),
        # pip builds below this folder, and a compiler cache then sees the paths that `make wheel` gave it.
        "TMPDIR": str(folder),
        "CCACHE_BASEDIR": str(folder),
        "PYTHONPYCACHEPREFIX": str(folder.with_name("bytecode")),
    }


def check(python: str, torch: str, source: str, folder: Path) -> None:
    is_wheel = source.endswith(".whl")
    if is_wheel and (size := Path(source).stat().st_size) > WHEEL_LIMIT:
        sys.exit(f"{source} has {size} bytes, and the limit is {WHEEL_LIMIT}.")

    def run(*command: str | Path, compiles: bool = False) -> str:
        environment = environment_for(folder, compiles=compiles)
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run(python, "-m", "venv", "venv")
    # uv links PyTorch's gigabytes from its cache, where pip would unpack them each time.
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", "venv", torch)
    install = "pip", "install", "--quiet", "--no-compile"
    place = source if "://" in source else Path(source).resolve()
    run(*install, "--config-settings", "build-dir=build/wheel", place, compiles=not is_wheel)
    run(*install, "narrowgauge[torch]")

    print(run("narrowgauge", "doctor").partition("\n\n")[0])
    loaded = json.loads(run("python", ROOT / "tests/install/load_in_order.py", "cuda", "narrowgauge.torch"))
    if strays := [path for path in loaded.values() if not Path(path).is_relative_to(folder)]:
        sys.exit(f"These are not the environment's own: {strays}")
    # It fails if a loss is not finite.
    print(run("narrowgauge", "train", "--steps", str(STEPS), "--out", "run"), flush=True)


def main(python: str, torch: str, *sources: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "user"  # Each has the same path, so PyTorch's bytecode is made once.
        for source in sources:
            print(f"== {source}", flush=True)
            folder.mkdir()
            check(python, torch, source, folder)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
