"""Where the C++ library lies. Importing this fails if it is not built."""

from pathlib import Path

LIBRARY_FILE = Path(__file__).with_name("lib") / "libnarrowgauge_python.so"
if not LIBRARY_FILE.exists():
    raise ImportError(
        f"narrowgauge's native library, {LIBRARY_FILE}, is not built. Run `make build` or `pip install .`."
    )
