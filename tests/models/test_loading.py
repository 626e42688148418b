"""Checkpoints and configs as they come, and the cache of packed weights."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from baton.config.errors import StartupError
from baton.engine.assembly import assemble
from baton.engine.request import Logprobs, Request
from baton.models.spec import read_spec
from baton.models.weight_cache import WeightCache
from tests.rig import models, pictures
from tests.rig.engines import run, settings_for
from tests.rig.families import DBRX

REQUEST = Request(models.token_ids(20, seed=0), 5, logprobs=Logprobs())


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def answer(model, **flags):
    return run(model, [REQUEST], **flags)[0][0]


def test_ranks_that_start_together_read_each_file_once_for_its_digest(tiny, tmp_path, monkeypatch):
    files = [tmp_path / str(number) for number in range(40)]
    for file in files:
        file.write_text(file.name)
    monkeypatch.setattr(hashlib, "file_digest", read := Mock(wraps=hashlib.file_digest))
    cache = WeightCache(settings_for(tiny, weight_cache_dir=str(tmp_path / "cache")))
    with ThreadPoolExecutor(8) as ranks:
        found = set(ranks.map(lambda _: tuple(map(cache.file_digest, files)), range(8)))
    assert found == {tuple(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)}
    assert read.call_count == len(files)


def test_dummy_weights_need_no_checkpoint_and_repeat(copy, tiny):
    (copy / "model.safetensors").unlink()
    first, second = (answer(copy, load_format="dummy", weight_cache_gb=0) for _ in range(2))
    assert first == second != answer(tiny)
    with pytest.raises(StartupError, match=r"has no safetensors or \.bin weights"):
        answer(copy)


@pytest.mark.parametrize(
    ("stored", "chosen"),
    [(torch.float32, torch.float32), (torch.float16, torch.bfloat16), (torch.bfloat16,) * 2],
)
def test_auto_dtype_follows_the_checkpoint(tmp_path, stored, chosen):
    folder = models.save_random(tmp_path, "llama", dtype=stored)
    assert read_spec(settings_for(folder)).dtype == chosen
    assert len(answer(folder).tokens) == 5


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_changes_the_rope_and_keeps_its_base(tmp_path, key):
    folder = models.save_random(tmp_path, "llama", rope_parameters={"rope_theta": 77.0})
    override = {key: {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}}
    spec = read_spec(settings_for(folder, json_model_override_args=override))
    rope = spec.architecture.ropes[0]
    assert (rope.parameters["rope_theta"], spec.info.context_length) == (77.0, 2048)
    assert spec.config_digest != read_spec(settings_for(folder)).config_digest


@pytest.mark.parametrize("model_type", pictures.SEEING)
def test_an_override_reaches_the_language_model_of_a_vision_model(tmp_path, model_type):
    folder = pictures.save_seeing(tmp_path, model_type)
    override = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rms_norm_eps": 0.25}
    model = read_spec(settings_for(folder, json_model_override_args=override)).architecture
    assert 3.0 in [rope.parameters.get("factor") for rope in model.ropes] and model.norm_eps == 0.25


@pytest.mark.parametrize("model_type", ["llama", "gemma", "phi", "granite", "cohere", "olmo2"])
def test_a_window_that_the_family_never_had_is_passed_over(tmp_path, model_type):
    spec = read_spec(settings_for(models.save_random(tmp_path, model_type, sliding_window=24)))
    assert spec.config["sliding_window"] == 24
    assert not any(attention.window for _, attention in spec.architecture.attentions())


def test_dbrx_has_its_rope_base_where_the_published_configs_have_it(tmp_path):
    folder = models.save_random(tmp_path, "dbrx", **DBRX | {"rope_parameters": None})
    assert read_spec(settings_for(folder)).architecture.ropes[0].parameters["rope_theta"] == 500


@pytest.mark.parametrize(
    ("override", "flags", "message"),
    [
        ({"architectures": ["T5Model"]}, {}, "unsupported architecture T5Model"),
        ({"hidden_act": "relu2"}, {}, "relu2"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "'dynamic' rope"),
        ({"hidden_size": "wide"}, {}, "hidden_size"),
        ({"num_hidden_layers": 3}, {}, "lacks layers.2"),
        ({"intermediate_size": 64}, {}, r"gate_proj.weight is \[100, 72\]"),
        ({}, {"dtype": "half"}, "bfloat16 or float32"),
        ({}, {"kv_cache_dtype": "bf16"}, "needs --dtype bfloat16"),
        ({}, {"memory_gb": 0.1}, "not enough memory"),
        ({}, {"max_total_tokens": 8}, "less than one page"),
    ],
)
def test_what_cannot_be_served_is_named(tiny, override, flags, message):
    with pytest.raises(StartupError, match=message):
        assemble(settings_for(tiny, json_model_override_args=override, **flags))


def test_learned_positions_cannot_be_stretched(tmp_path):
    with pytest.raises(StartupError, match="only 1024 positions"):
        read_spec(settings_for(models.save_random(tmp_path, "gpt2"), context_length=2048))


def test_a_config_saved_on_windows_reads_the_same(copy, tiny):
    text = json.dumps(json.loads((copy / "config.json").read_text()), indent=1)
    (copy / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert answer(copy) == answer(tiny)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(copy, file):
    (copy / file).write_bytes((copy / file).read_bytes()[:-40])
    with pytest.raises(StartupError, match=file):
        answer(copy)


def test_packed_weights_are_reused_and_mended(tiny, tmp_path):
    expected = answer(tiny, weight_cache_dir=tmp_path)
    files = [*tmp_path.glob("weights-4/*/matrices"), *tmp_path.glob("facts-1/*")]
    written, whole = [file.stat().st_mtime_ns for file in files], list(map(Path.read_bytes, files))
    assert answer(tiny, weight_cache_dir=tmp_path) == expected
    assert len(files) == 3 and [file.stat().st_mtime_ns for file in files] == written
    for kept in (0, 20, -1):
        for file, content in zip(files, whole, strict=True):
            file.unlink()  # The last engine may still have it mapped.
            file.write_bytes(content[:kept])
        assert answer(tiny, weight_cache_dir=tmp_path) == expected
        assert list(map(Path.read_bytes, files)) == whole


def test_new_weights_in_the_same_folder_are_noticed_and_the_cap_drops_the_old(tmp_path):
    flags = {"weight_cache_dir": tmp_path / "cache", "weight_cache_gb": 0.0006}
    (older_format := tmp_path / "cache/weights-1/key").mkdir(parents=True)
    (older_format / "head.npy").write_bytes(bytes(600000))
    old = answer(models.save_random(tmp_path / "model", "llama"), **flags)
    folder = models.save_random(tmp_path / "model", "llama", seed=1)
    assert old != answer(folder, **flags) == answer(folder, weight_cache_gb=0)
    assert len(list(tmp_path.glob("cache/weights-*/*"))) == 1


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert answer(tiny, weight_cache_dir=tmp_path / "file") == answer(tiny)
    assert "cannot cache them" in caplog.text


def test_a_hub_model_is_fetched_into_the_download_folder(tmp_path):
    spec = read_spec(settings_for(models.GPT2, download_dir=str(tmp_path), load_format="dummy"))
    assert spec.folder.is_relative_to(tmp_path) and not list(tmp_path.rglob("*.safetensors"))
