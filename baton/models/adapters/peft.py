"""Reads an adapter that PEFT has saved, and refuses whatever would not give PEFT's results."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.models.adapters import Room
from baton.models.adapters.base import Base
from baton.models.adapters.sites import Pair
from baton.models.checkpoint import usual_name
from baton.models.shards import Shards
from baton.models.source import fetch_folder, read_json
from baton.models.spec import ModelSpec

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# Options that change the arithmetic, and what they are known as.
VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias",
    "trainable_token_indices": "trained tokens",
}
# The others, such as PiSSA, also change the base's weights.
PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
WRAPPER = "base_model.model."
HALF = re.compile(r"(.+)\.lora_(?:(A|B)\.weight|embedding_(A|B))")
COPY = re.compile(r"(.+?)(?:\.base_layer)?\.(weight|bias)")
USUAL_RANK, MOST_RANK = 64, 4096
# SGLang's names for the modules that it joins.
JOINED = {
    "qkv_proj": "qkv_proj q_proj k_proj v_proj",
    "gate_up_proj": "gate_up_proj gate_proj up_proj",
}
NO_PLACE = "this model has no such module, or it is one of a routed expert or a vision tower"


def fetch_adapter(path: str, settings: Settings) -> Path:
    return fetch_folder(path, None, settings, [CONFIG, *WEIGHTS])


def room_for(settings: Settings, spec: ModelSpec) -> Room | None:
    if not settings.has_adapters:
        return None
    if not spec.family:
        raise StartupError("--enable-lora needs a family with code of Baton's own")
    folders = [fetch_adapter(each.path, settings) for each in settings.listed_adapters()]
    rank = settings.max_lora_rank or max(map(largest_rank, folders), default=USUAL_RANK)
    given = " ".join(JOINED.get(name, name) for name in settings.lora_target_modules).split()
    modules = None if not given or "all" in given else frozenset(given)
    return Room(settings.max_loras_per_batch, min(max(rank, 1), MOST_RANK), modules)


def largest_rank(folder: Path) -> int:
    config = read_json(folder / CONFIG)
    patterns = config.get("rank_pattern")
    ranks = [config.get("r", 8), *(patterns.values() if isinstance(patterns, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


def read_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], room: Room, base: Base | None
) -> dict[str, Pair]:
    """By module, in float32, and with the scale in the second. `shapes` are the modules'."""
    config = read_json(folder / CONFIG)
    check_kind(config)
    if not (files := [folder / name for name in WEIGHTS if (folder / name).is_file()]):
        raise StartupError(f"{folder} has no {' or '.join(WEIGHTS)}")
    trained_on = str(config.get("base_model_name_or_path") or "")
    if base:
        base.check_name(trained_on)
    another = f"; it is for another base{f', {trained_on}' if trained_on else ''}"

    shards = Shards(files[:1])
    halves: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in sorted(shards.names):
        if match := HALF.fullmatch(name.removeprefix(WRAPPER)):
            halves[match[1]][match[2] or match[3]] = shards.read(name).float()
        elif not is_copy(name, shards, config, base):
            raise StartupError(f"it replaces {name} of the base, which only merging can apply")
    if not halves:
        raise StartupError(f"{files[0]} has no LoRA matrices")

    pairs = {}
    for stored, found in halves.items():
        # transformers has renamed Mixtral's router.
        names = usual_name(stored), usual_name(stored).replace(".mlp.", ".block_sparse_moe.")
        if not (module := next((name for name in names if name in shapes), None)):
            raise StartupError(f"it adapts {stored}, but {NO_PLACE}{another * bool(trained_on)}")
        if not room.takes(module):
            raise StartupError(f"it adapts {stored}, which --lora-target-modules leaves out")
        if found.keys() != {"A", "B"}:
            raise StartupError(f"it has only one of the two matrices of {stored}")
        (outputs, inputs), (rank, scale) = shapes[module], rank_and_scale(config, stored)
        if (sizes := [[*found[half].shape] for half in "AB"]) != [[rank, inputs], [outputs, rank]]:
            raise StartupError(
                f"its matrices for {stored} are {sizes[0]} and {sizes[1]}, but rank {rank} needs "
                f"{[rank, inputs]} and {[outputs, rank]} here{another * (sizes[0][:1] == [rank])}"
            )
        if rank > room.rank:
            raise StartupError(f"{stored} has rank {rank}, and --max-lora-rank is {room.rank}")
        pairs[module] = found["A"].contiguous(), (found["B"].t() * scale).contiguous()
        if not all(torch.isfinite(each).all() for each in pairs[module]):
            raise StartupError(f"its matrices for {stored} hold NaN or infinity")
    return pairs


def is_copy(name: str, shards: Shards, config: Mapping[str, Any], base: Base | None) -> bool:
    """PEFT saves the embedding and the head too, when it adapts either."""
    if not (match := COPY.fullmatch(name.removeprefix(WRAPPER))):
        return False
    if match[1].endswith(listed(config, "modules_to_save")):
        return False
    return not base or base.has(f"{usual_name(match[1])}.{match[2]}", shards.read(name))


def listed(config: Mapping[str, Any], option: str) -> tuple[str, ...]:
    given = config.get(option) or []
    return tuple(map(str, given if isinstance(given, list) else [given]))


def check_kind(config: Mapping[str, Any]) -> None:
    if (kind := str(config.get("peft_type", "LORA")).upper()) != "LORA":
        raise StartupError(f"its peft_type is {kind}, and only LORA can be applied")
    for option, name in VARIANTS.items():
        if config.get(option):
            raise StartupError(f"it uses {name} ({option}), which Baton cannot apply")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise StartupError(
            f"its init_lora_weights is {start!r}, which changes the base; save it with PEFT's "
            "path_initial_model_for_weight_conversion"
        )


def rank_and_scale(config: Mapping[str, Any], module: str) -> tuple[int, float]:
    if f"{module}.weight".endswith(listed(config, "target_parameters")):
        module += ".weight"

    def chosen(option: str, patterns: str) -> Any:
        given = (config.get(patterns) or {}).items()
        matching = (value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, config.get(option, 8))

    try:
        rank, alpha = int(chosen("r", "rank_pattern")), float(chosen("lora_alpha", "alpha_pattern"))
        return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, ArithmeticError, re.error) as error:
        raise StartupError(f"its r, lora_alpha or their patterns are not valid: {error}") from None
