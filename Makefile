VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: build
build:
	test -f build/build.ninja || cmake -S . -B build -G Ninja -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
	cmake --build build -j $$(nproc)
	cmake --install build --prefix python >/dev/null
