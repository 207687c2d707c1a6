"""Stored state with any damage is loaded so that it works, or is refused by name and changes nothing."""

import copy
import io
import json
import pickle
import re
import shutil

import pytest
import safetensors.torch
import stored_files as stored
import torch
import torch.distributed.checkpoint as dcp
from stored_files import DELAYED, STORED, WIDTH
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import narrowgauge.torch as ng
from narrowgauge import _pickles
from narrowgauge.cli.errors import UserError
from narrowgauge.cli.generate import llama, weights
from narrowgauge.cli.train import checkpoint, loop
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.trainer import Trainer
from support.fuzzing import ODD_VALUES, altered, damaged, fuzz

pytestmark = pytest.mark.filterwarnings("ignore")


def odd_tensors(like):
    like = like if isinstance(like, torch.Tensor) else torch.ones(3)
    others = torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn
    values = -1, 0, torch.nan, torch.inf, 1e-44, 3e38
    return [
        *(like.to(dtype) for dtype in others),
        *(torch.full(like.shape, value) for value in values),
        *(like[None], like.flatten()[:0], like.flatten()[:1], torch.cat([like.flatten()] * 2), torch.tensor(2.0)),
    ]


def odd_entries(like):
    kinds = [like.to("meta"), like.float().to_sparse(), like.float().numpy()] if isinstance(like, torch.Tensor) else []
    return [*ODD_VALUES, *odd_tensors(like), *kinds]


def refusal(load, kind, pattern):
    """Whether `load()` raises that error, whose message must then match."""
    try:
        load()
    except kind as error:
        if not re.search(pattern, str(error), re.DOTALL):
            raise
        return True
    return False


def assert_unchanged(actual, before):
    torch.testing.assert_close(actual, before, rtol=0, atol=0, equal_nan=True)


def fuzz_linear(states, count):
    """`states(draw)` is a state dict for a `Linear`."""
    sound = safetensors.torch.load_file(STORED / "served-1/linear.safetensors")
    linear, x = ng.Linear(WIDTH, WIDTH, device="cpu"), torch.ones(WIDTH, WIDTH)
    linear.load_state_dict({key: value if "extra" in key else 2 * value for key, value in sound.items()})
    before = copy.deepcopy(linear.state_dict())

    def check(draw):
        state = states(draw)
        if refusal(lambda: linear.load_state_dict(state, strict=False), RuntimeError, r"Linear '': .+\. [A-Z].+\.$"):
            assert_unchanged(linear.state_dict(), before)
            return False
        linear.load_state_dict(copy.deepcopy(linear.state_dict()))  # What it took, it can save and load again.
        with ng.autocast(recipe=DELAYED):
            assert linear(x).shape == x.shape
        linear.load_state_dict(before)
        return True

    fuzz(check, count)


def as_tensor(content):
    return torch.tensor(list(content), dtype=torch.uint8)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file


def test_a_modules_entries():
    sound = stored.under("linear.", safetensors.torch.load_file(STORED / "modules-1/every_module.safetensors"))
    fuzz_linear(lambda draw: altered(draw, sound, odd_entries), 200)


def test_the_bytes_of_an_extra_state():
    sound = safetensors.torch.load_file(STORED / "served-1/linear.safetensors")
    content = bytes(sound["_extra_state"].tolist())
    older = saved(stored.under("fp8_meta_", stored.expected("served-1"))).getvalue()

    def state(draw):
        entry = as_tensor(damaged(draw, content)) if draw.random() < 0.8 else io.BytesIO(damaged(draw, older))
        return sound | {"_extra_state": entry}

    fuzz_linear(state, 400)


def test_the_entries_of_an_extra_state():
    sound = safetensors.torch.load_file(STORED / "served-1/linear.safetensors")
    entries = stored.under("fp8_meta_", stored.expected("served-1")) | {"recipe": None}
    ways = {"forward": "fwd", "backward": "bwd"}
    nested = {name: {key: value for key, value in entries.items() if way in key} for name, way in ways.items()}

    def odd(like):
        return [*odd_entries(like), torch.ones(1, 3).expand(2**40, 3)]

    def state(draw):
        changed = altered(draw, draw.choice((entries, nested)), odd)
        return sound | {"_extra_state": as_tensor(pickle.dumps(changed)) if draw.random() < 0.7 else saved(changed)}

    fuzz_linear(state, 150)


@pytest.mark.parametrize("content", [b"\x96" + (2**33).to_bytes(8, "little"), b"\x8e" + (2**33).to_bytes(8, "little")])
def test_a_pickle_cannot_ask_for_memory_that_it_does_not_fill(content):
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        _pickles.load(b"\x80\x05" + content, {})


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
def test_an_optimizers_state_dict(name):
    sound = torch.load(STORED / "optimizers-1/state_dicts.pt", weights_only=True)[name]
    parameter, optimizer = stored.optimizer_for(name, torch.ones(WIDTH, WIDTH), lr=0.1)
    parameter.grad = torch.ones_like(parameter)

    def check(draw):
        optimizer.load_state_dict(sound)
        before, state = copy.deepcopy(optimizer.state_dict()), altered(draw, sound, odd_entries)
        errors = ValueError, NotImplementedError
        if refusal(lambda: optimizer.load_state_dict(state), errors, rf"^{type(optimizer).__name__}: .+\. [A-Z].+\.$"):
            assert_unchanged(optimizer.state_dict()["state"], before["state"])
            assert optimizer.state_dict()["param_groups"] == before["param_groups"]
            return False
        return not refusal(optimizer.step, ValueError, r"^Muon: ns_steps is")  # That limit is the kernel's.

    fuzz(check, 80)


def test_a_distributed_checkpoint(tmp_path):
    """PyTorch parses the files. The entries in them, and the file `latest`, are ours to check."""
    dcp_to_torch_save(STORED / "distributed-1/run/checkpoint-1", tmp_path / "entries")
    sound = torch.load(tmp_path / "entries", weights_only=True)
    planner = {"flatten_state_dict": False, "flatten_sharded_tensors": False}

    def check(draw):
        shutil.rmtree(place := tmp_path / "checkpoint-1", ignore_errors=True)
        entries = altered(draw, sound, lambda like: [*ODD_VALUES, *odd_tensors(like)])
        writer = dcp.FileSystemWriter(place, sync_files=False)
        dcp.save(entries, storage_writer=writer, planner=dcp.DefaultSavePlanner(**planner), no_dist=True)
        latest = b"checkpoint-1\n"
        (tmp_path / "latest").write_bytes(damaged(draw, latest) if draw.random() < 0.1 else latest)
        training = stored.small_training("cpu", lr=0.5)
        before = copy.deepcopy(stored.training_state(*training))
        errors, pattern = (
            (ValueError, RuntimeError, FileNotFoundError),
            r"^(load_checkpoint|FusedAdam): .+\. [A-Z].+\.$",
        )
        if refusal(lambda: ng.distributed.load_checkpoint(tmp_path, *training), errors, pattern):
            assert_unchanged(stored.training_state(*training), before)
            return False
        training[0](torch.ones(2, WIDTH)).sum().backward()
        training[1].step()
        return True

    fuzz(check, 40)


@pytest.fixture
def run(tmp_path):
    """The path of a sound checkpoint, and a pattern for its refusal."""
    path = stored.unpack_run("transformer", tmp_path)
    return path, rf"^{re.escape(str(path))}[^\n]+\. [A-Z][^\n]+\.$"


def test_the_bytes_of_a_training_checkpoint(run):
    path, pattern = run
    content, sound = path.read_bytes(), copy.deepcopy(checkpoint.load(path))
    header = 8 + int.from_bytes(content[:8], "little")

    def check(draw):
        path.unlink()
        path.write_bytes(
            damaged(draw, content, draw.choice((header, header, None))) if draw.random() < 0.95 else content
        )
        if refusal(lambda: checkpoint.load(path), UserError, pattern):
            return False
        loaded = checkpoint.load(path)
        assert (loaded.settings, loaded.data, loaded.timing) == (sound.settings, sound.data, sound.timing)
        assert_unchanged(loaded.tensors, sound.tensors)
        return True

    fuzz(check, 200)


def test_the_entries_of_a_training_checkpoint_that_was_edited(run):
    path, pattern = run
    corpus, tensors = Corpus.read(path.parents[1] / "text"), safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        metadata = {name: text for name, text in file.metadata().items() if name != "crc32"}
    records = {name: json.loads(metadata[name]) for name in ("settings", "data", "timing")}

    def resume():
        loaded = checkpoint.load(path)
        if loaded.settings.batch * loaded.settings.context * loaded.settings.steps > 2**24:
            return  # The command compares those with the device's memory and the data's size.
        trainer = Trainer(corpus, loaded.settings, torch.device("cpu"))
        with checkpoint.restoring(path):
            trainer.restore(loaded.tensors)
        assert loop.tokens_per_second(trainer, loaded.timing) >= 0
        trainer.step()

    def check(draw):
        path.unlink()
        if draw.random() < 0.8:
            changed = dict.fromkeys(records, "") | {name: json.dumps(r) for name, r in altered(draw, records).items()}
            safetensors.torch.save_file(tensors, path, metadata | changed)
        else:
            changed = {name: tensor.clone() for name, tensor in altered(draw, tensors, odd_tensors).items()}
            safetensors.torch.save_file(changed, path, metadata)
        return not refusal(resume, UserError, pattern)

    fuzz(check, 80)


LLAMA = {
    "model_type": "llama",
    **{"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64, "sliding_window": 4},
    **{"rms_norm_eps": 1e-5, "rope_theta": 100.0, "hidden_act": "silu", "attention_bias": False, "eos_token_id": [2]},
}
SCALINGS = [
    {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"type": "yarn", "factor": 4.0, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 16},
]


def test_a_hugging_face_models_json(tmp_path):
    safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / "shard")
    index = {"weight_map": {"a": "shard", "b": "shard"}}

    def read():
        architecture = llama.Architecture.read(tmp_path / llama.CONFIG)
        assert architecture.rotation.frequencies.isfinite().all()
        assert len(architecture.shapes()) > architecture.layers
        assert all(type(token) is int for token in llama.end_tokens(tmp_path))
        weights.Weights(tmp_path)

    def check(draw):
        files = {llama.CONFIG: LLAMA | {"rope_scaling": draw.choice(SCALINGS)}, weights.INDEX: index}
        name = draw.choice([llama.CONFIG] * 5 + [weights.INDEX])
        if draw.random() < 0.3 and name == llama.CONFIG:
            files[name]["rope_scaling"] = altered(draw, files[name]["rope_scaling"])
        elif draw.random() < 0.8:
            files[name] = altered(draw, files[name])
        for each, values in files.items():
            content = json.dumps(values).encode()
            (tmp_path / each).write_bytes(damaged(draw, content) if each == name and draw.random() < 0.2 else content)
        return not refusal(read, (UserError, OSError), rf"^{re.escape(str(tmp_path))}.+\. [A-Z].+\.$|name too long")

    fuzz(check, 400)
