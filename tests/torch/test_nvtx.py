"""NVTX ranges, as a profiler sees them."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from layer_harness import CURRENT, SHAPE, build, noise

import narrowgauge.torch as ng
from support.c_api import Output, invoke, stream_of

# The least of a profiler: NVTX opens it by NVTX_INJECTION64_PATH, and it prints the ranges of named domains.
PRINTER = r"""
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

static nvtxDomainHandle_t create_domain(const char* name) { return (nvtxDomainHandle_t)strdup(name); }

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  return printf("%s push %s\n", (const char*)domain, range->message.ascii);
}

static int pop(nvtxDomainHandle_t domain) { return printf("%s pop\n", (const char*)domain); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const NvtxExportTableCallbacks* callbacks = export_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table = NULL;
  unsigned size = 0;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""
FORWARD = "quantize input, quantize weight, fprop"
BACKWARD = "quantize gradient, quantize weight, dgrad, wgrad"
PASSES = f"""
TransformerLayer: {FORWARD}, attention, {FORWARD}, {FORWARD}, {FORWARD}
TransformerLayer backward: {BACKWARD}, {BACKWARD}, norm, {BACKWARD}, attention, {BACKWARD}, norm
Linear: {FORWARD}
Linear backward: quantize gradient
Linear weight gradients: wgrad
Linear: quantize input
ng_quantize:
"""


def run_passes(device):
    x = noise(SHAPE, 1, device=device)
    for layer in (build("TransformerLayer", device), delayed := build("Linear", device, delay_wgrad_compute=True)):
        with ng.autocast(recipe=CURRENT):
            y = layer(x)
        y.sum().backward()
    delayed.backward_dw()

    class Failing(ng.Float8CurrentScalingQuantizer):
        def quantize(self, tensor, **_):
            raise ZeroDivisionError

    try:
        with ng.autocast(recipe=ng.recipe.CustomRecipe(lambda _: Failing(torch.float8_e4m3fn, device=device))):
            delayed(x)
    except ZeroDivisionError:
        invoke("quantize", x, Output(plain=torch.empty_like(x)), stream_of(device))


def test_ranges_name_each_pass_and_its_stages_and_end_after_an_error(device, tmp_path):
    folders = [Path(folder, "nvidia/cu13/include") for folder in sys.path] + [Path("/usr/local/cuda/include")]
    headers = next(folder for folder in folders if (folder / "nvtx3").exists())
    source, printer = tmp_path / "printer.c", tmp_path / "printer.so"
    source.write_text(PRINTER)
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", printer], check=True)
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(printer), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__, device], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    passes, depth = [], 0
    for line in result.stdout.splitlines():
        if line.startswith("narrowgauge push "):
            passes += [[]] if depth == 0 else []
            passes[-1].append(line.removeprefix("narrowgauge push "))
            depth += 1
        depth -= line == "narrowgauge pop"
    assert depth == 0
    assert [f"{name}: {', '.join(stages)}".strip() for name, *stages in passes] == PASSES.strip().splitlines()


if __name__ == "__main__":
    run_passes(sys.argv[1])
