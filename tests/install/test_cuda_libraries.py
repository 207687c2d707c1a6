"""A C program that was built with find_package(narrowgauge), on machines whose CUDA libraries are mocks."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.c_api import MISSING_LIBRARY, PACKAGE, RUNTIME_ERROR

HERE = Path(__file__).parent
# Without its cache, the system's loader sees no toolkit. It still looks in these.
LOADER = re.search(r"/\S*/ld-[^/\s]*so\S*", Path("/proc/self/maps").read_text())[0]
SYSTEM_FOLDERS = [Path("/usr/lib"), Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu")]

DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
CUDA_12 = [DRIVER, "libnvrtc.so.12", "libcublasLt.so.12", "libcudart.so.12"]
VERSIONS = {"DRIVER": 12040, "ARCHITECTURE": 90, "NVRTC": 12060, "CUBLAS": 120604, "CUDNN": 90400, "CUDNN_CUDA": 12060}
MACHINE = "This machine has Mock GPU (compute capability 9.0), and a driver for CUDA 12.4."


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the program, the mock, and a copy of the package that has no NVIDIA wheels beside it."""
    folder = tmp_path_factory.mktemp("consumer")
    for part in ("lib", "include"):
        shutil.copytree(PACKAGE / part, folder / "site" / "narrowgauge" / part)
    prefix = f"-DCMAKE_PREFIX_PATH={folder / 'site' / 'narrowgauge'}"
    subprocess.run(["cmake", "-S", HERE / "consumer", "-B", folder, prefix], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)

    # Every other function that the library may ask for does nothing, and succeeds.
    names = re.findall(
        rb"\0((?:cu|nvrtc|cublasLt|cudnn)[A-Z]\w+)(?=\0)", (PACKAGE / "lib/libnarrowgauge.so").read_bytes()
    )
    stubs = "".join(f"__attribute__((weak)) int {name.decode()}(void) {{ return 0; }}\n" for name in set(names))
    command = ["cc", "-shared", "-fPIC", "-o", folder / "mock.so", HERE / "mock_cuda.c", "-x", "c", "-"]
    subprocess.run(command, input=stubs, text=True, check=True)
    return folder


@pytest.fixture
def attempt(built, tmp_path):
    """Makes a call on a machine with these files in `tmp_path`, and none of the `absent` ones anywhere."""

    def attempt(call, files, absent=None, **settings):
        if absent and any(next(folder.glob(f"{absent}.so.*"), None) for folder in SYSTEM_FOLDERS):
            pytest.skip(f"the system has a {absent} that cannot be hidden")
        for file in files:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            shutil.copy(built / "mock.so", tmp_path / file)
        variables = {
            "NARROWGAUGE_LIBRARY_PATH": tmp_path,
            "NARROWGAUGE_CACHE_DIR": "",
            "TARGET": 90,
            **VERSIONS,
            **settings,
        }
        environment = {name: str(value) for name, value in variables.items()}
        command = [LOADER, "--inhibit-cache", built / "consumer", call]
        status, _, text = subprocess.check_output(command, env=environment, text=True).partition(" ")
        return int(status), text

    return attempt


def assert_says(outcome, status, *parts):
    assert outcome[0] == status, outcome
    assert not [part for part in parts if str(part) not in outcome[1]], outcome


def test_no_driver(attempt):
    outcome = attempt("kernel", [], absent="libcuda")
    assert_says(outcome, MISSING_LIBRARY, DRIVER, "Install a driver for CUDA 12.1 or later")


def test_a_driver_that_is_too_old(attempt, tmp_path):
    outcome = attempt("gemm", CUDA_12, DRIVER=11080)
    assert_says(outcome, MISSING_LIBRARY, tmp_path / DRIVER, "Mock GPU", "for CUDA 11.8", "Install release 530")


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(34, "the toolkit's stub"), (100, "CUDA_VISIBLE_DEVICES"), (803, "Reboot"), (999, "nvidia-smi")],
)
def test_a_driver_that_does_not_start(attempt, tmp_path, code, remedy):
    outcome = attempt("kernel", CUDA_12, START=code)
    assert_says(outcome, RUNTIME_ERROR, f"CUDA 12.4 ({tmp_path / DRIVER})", f"error {code}", remedy)


@pytest.mark.parametrize(
    ("call", "absent", "driver", "package"),
    [
        ("kernel", "libnvrtc", 12040, "nvidia-cuda-nvrtc-cu12"),
        ("kernel", "libnvrtc", 13020, "nvidia-cuda-nvrtc"),
        ("gemm", "libcublasLt", 12040, "nvidia-cublas-cu12"),
        ("gemm", "libcublasLt", 14000, "nvidia-cublas"),
    ],
)
def test_an_absent_library_names_the_package_that_suits_the_driver(attempt, call, absent, driver, package):
    outcome = attempt(call, [DRIVER], absent, DRIVER=driver)
    machine = f"Mock GPU (compute capability 9.0), and a driver for CUDA {driver // 1000}."
    assert_says(outcome, MISSING_LIBRARY, absent, machine, f"`pip install {package}`", "NARROWGAUGE_LIBRARY_PATH")


@pytest.mark.parametrize(
    ("call", "file", "settings", "found", "package"),
    [
        ("kernel", "libnvrtc.so.12", {"NVRTC": 12010}, "NVRTC 12.1", "nvidia-cuda-nvrtc-cu12"),
        ("kernel", "libnvrtc.so.11.2", {"NVRTC": 11080}, "NVRTC 11.8", "nvidia-cuda-nvrtc-cu12"),
        ("gemm", "libcublasLt.so.12", {"CUBLAS": 120103}, "cuBLASLt 12.1.3", "nvidia-cublas-cu12"),
        ("gemm", "libcublasLt.so.11", {"CUBLAS": 111103}, "cuBLASLt 11.11.3", "nvidia-cublas-cu12"),
    ],
)
def test_a_library_that_is_too_old(attempt, tmp_path, call, file, settings, found, package):
    outcome = attempt(call, [DRIVER, file], file.partition(".")[0], **settings)
    problem = f"{found} ({tmp_path / file}) is too old: narrowgauge needs 12.6."
    assert_says(outcome, MISSING_LIBRARY, problem, MACHINE, f"`pip install --upgrade {package}`")


def test_a_library_that_is_newer_than_the_driver(attempt):
    outcome = attempt("kernel", [DRIVER, "libnvrtc.so.13"], "libnvrtc", NVRTC=13000)
    remedy = "Upgrade the driver, or run `pip install nvidia-cuda-nvrtc-cu12`"
    assert_says(outcome, MISSING_LIBRARY, "NVRTC 13.0", "needs a driver for CUDA 13", MACHINE, remedy)


@pytest.mark.parametrize(("driver", "chosen"), [(12040, "libnvrtc.so.12"), (13000, "libnvrtc.so.13")])
def test_of_two_releases_the_newest_that_the_driver_runs_is_taken(attempt, tmp_path, driver, chosen):
    # A GPU that the compiler does not know makes it give its path.
    outcome = attempt("kernel", [*CUDA_12, "libnvrtc.so.13"], DRIVER=driver, ARCHITECTURE=120)
    problem = f"({tmp_path / chosen}) is too old: it cannot compile for sm_120."
    assert_says(outcome, MISSING_LIBRARY, problem, "Mock GPU (compute capability 12.0)", "--upgrade")


def test_the_compiler_that_crashes_for_sm_120_is_refused(attempt):
    outcome = attempt("kernel", CUDA_12, NVRTC=12080, ARCHITECTURE=120, TARGET=120)
    assert_says(outcome, MISSING_LIBRARY, "NVRTC 12.8", "sm_120, which needs 12.9", "--upgrade nvidia-cuda-nvrtc-cu12")


def test_a_product_reaches_cuda_12s_cublas(attempt):
    assert_says(attempt("gemm", CUDA_12), RUNTIME_ERROR, "the mock has no algorithm")


@pytest.mark.parametrize(
    ("files", "settings", "reasons"),
    [
        ([], {}, ["cuDNN could not be opened", "`pip install nvidia-cudnn-cu12`"]),
        (["libcudnn.so.8"], {"CUDNN": 8907}, ["cuDNN 8.9.7", "needs 9.0", "`pip install --upgrade nvidia-cudnn-cu12`"]),
        ([CUDNN], {"CUDNN": 91900, "CUDNN_CUDA": 13000}, ["cuDNN 9.19.0", "needs a driver for CUDA 13", "cudnn-cu12"]),
    ],
)
def test_attention_does_without_an_unusable_cudnn_and_says_why(attempt, files, settings, reasons):
    outcome = attempt("attention", [*CUDA_12, *files], "libcudnn", **settings)
    assert_says(outcome, 0, "tiled CUDA kernel", MACHINE, *reasons)


def test_cudnn_in_a_folder_of_its_own(attempt, tmp_path):
    folders = f"{tmp_path}:{tmp_path / 'custom'}"
    outcome = attempt("attention", [*CUDA_12, f"custom/{CUDNN}"], NARROWGAUGE_LIBRARY_PATH=folders)
    assert_says(outcome, 0, "cuDNN before 9.5.1")  # Only the mock is that old.
