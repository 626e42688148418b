"""Runs a step through transformers' model, as one long sequence whose attention is Baton's."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from baton.config.errors import StartupError
from baton.kernels.buffers import Batch, Rows, Scoring
from baton.kernels.device import Action
from baton.kernels.ops import Ops
from baton.models.adapters.sites import Site
from baton.models.architecture import Attention
from baton.models.borrowed.modules import pack_linears, read_model, tensors_in
from baton.models.checkpoint import digest_of
from baton.models.family import require
from baton.models.offload import Offload
from baton.models.packing import Packer
from baton.models.quantization.kv_scales import KvScales
from baton.models.resident import Resident
from baton.models.shards import weight_files
from baton.models.share import WHOLE
from baton.models.spec import ModelSpec
from baton.models.weight_cache import WeightCache
from baton.models.workspace import Workspace

# More rows than any graph is made for.
UNGRAPHED = 2**31
# What attention functions are given, beside the options that `_note` reads, and may ignore.
HARMLESS = {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions"}
# Of the pass under way. Not every model hands its options down to its attention.
ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    """Takes [1, heads, rows, dim], and gives [1, rows, heads, dim]."""
    require(mask is None, "an attention mask of its own")
    require(getattr(module, "is_causal", True), "an encoder's attention")
    return ATTEND.get()(q, k, v, options), None


transformers.AttentionInterface.register("baton", attention)


class Output(tuple[Tensor]):
    """Of the layers. It has no cache, attentions or other extras."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class Finished(nn.Module):
    """Stands in for the layers, so that the model's own code turns their output into logits."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        vars(self)["layers"] = layers

    def forward(self, *arguments: Any, inputs_embeds: Tensor, **options: Any) -> Output:
        return Output([inputs_embeds])

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else getattr(self.layers, name)


class Borrowed:
    offload: Offload | None = None
    is_captured, share = False, WHOLE
    sites: Sequence[Site] = ()
    kv_scales: Callable[[], KvScales] = dict

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        cache: WeightCache,
        packed: Callable[..., Any],
        where: torch.device,
        resident: Resident,
    ) -> None:
        self._spec, self._where, self.digest = spec, where, "dummy-borrowed"
        if spec.info.load_format != "dummy":
            self.digest = digest_of(weight_files(spec.folder, spec.info.load_format), cache)
        if spec.rounding and ops.device.queued:
            raise StartupError(
                "on a GPU, --quantization and SELF are only for Baton's own families"
            )
        self._top = read_model(spec, "baton").requires_grad_(False).to(self._where)
        if not ops.device.queued:
            pack_linears(self._top, Packer(ops, spec.dtype, spec.rounding), self.digest, packed)
        resident.tensors += tensors_in(self._top)
        self._table, self._layers = self._top.get_input_embeddings(), self._top.base_model
        setattr(self._top, self._top.base_model_prefix, Finished(self._layers))
        self._scorings: list[Scoring] = []
        self._replays: WeakKeyDictionary[Workspace, list[Action]] = WeakKeyDictionary()
        self._try()
        resident.tensors += [each.sinks for each in self._scorings if each.sinks is not None]

    def forward(self, space: Workspace, batch: Batch, tokens: Tensor) -> None:
        count, (qkv, attended) = len(batch.seats), self._buffers(space)
        if space not in self._replays:
            self._replays[space] = [self._capture(space, n) for n in range(len(self._scorings))]
        replays = iter(self._replays[space])

        def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            qkv.data[:count] = torch.cat([q, k, v], 1)[0].transpose(0, 1).flatten(1)
            next(replays)()
            return attended.data[:count].to(q.dtype, copy=True).view(1, count, q.shape[1], -1)

        inlaid = space.inlaid[:count]
        given = space.inlays.data[inlaid].to(self._spec.dtype)
        embedded = torch.where(inlaid[:, None] < 0, self._table(tokens[:count]), given)
        self._hidden = self._run(embedded, batch.positions.long(), attend)

    def finish(self, space: Workspace, wanted: Batch, rows: Tensor) -> None:
        self._hidden = self._hidden[rows[: len(wanted.seats)]]

    def head(self, space: Workspace, logits: Rows, picks: Batch, rows: Tensor) -> None:
        count = len(picks.seats)
        logits.data[:count] = self._logits(self._hidden[rows[:count]])

    def hidden(self, space: Workspace) -> Tensor:
        return self._hidden

    def _run(self, embedded: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        inputs = {"inputs_embeds": embedded[None], "position_ids": positions[None]}
        token = ATTEND.set(attend)
        try:
            hidden: Tensor = self._layers(**inputs, use_cache=False)[0][0]
        finally:
            ATTEND.reset(token)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._top(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits

    def _buffers(self, space: Workspace) -> tuple[Rows, Rows]:
        block = self._block(0)
        qkv = space.rows("qkv", (block.heads + 2 * block.kv_heads) * block.head_dim)
        return qkv, space.rows("attended", block.heads * block.head_dim)

    def _capture(self, space: Workspace, layer: int) -> Action:
        ops, cache, batch = space.ops, space.caches[layer], space.largest
        qkv, out = self._buffers(space)

        def step() -> None:
            ops.write_kv(qkv, cache, batch, None)
            ops.attend(out, qkv.columns(0, out.data.shape[1]), cache, batch, self._scorings[layer])

        return ops.capture(step, UNGRAPHED)

    def _block(self, layer: int) -> Attention:
        layers = self._spec.architecture.layers
        require(layer < len(layers), "more attention calls than layers")
        block = layers[layer].mixer
        assert isinstance(block, Attention)
        return block

    def _try(self) -> None:
        """Learns how each layer scores. With attention left out, no token may reach another."""
        width = self._spec.architecture.width
        require(self._table.embedding_dim == width, "embeddings of another width than its layers")
        positions = torch.arange(3, device=self._where)
        try:
            outputs = []
            for tokens in positions, positions.clamp(min=1):
                self._scorings.clear()
                outputs.append(self._logits(self._run(self._table(tokens), positions, self._note)))
        except StartupError:
            raise
        except Exception as error:  # The model's code may raise anything.
            name = type(self._top).__name__
            raise StartupError(f"{name} does not run on Baton's attention: {error!r}") from None
        require(
            len(self._scorings) == len(self._spec.architecture.layers), "layers without attention"
        )
        same = torch.allclose(outputs[0][1:], outputs[1][1:], rtol=0.02, atol=0.02, equal_nan=True)
        require(same, "a way for tokens to meet outside attention")

    def _note(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        block = self._block(len(self._scorings))
        found = [(x.shape[1], x.shape[3]) for x in (q, k, v)]
        expected = [(heads, block.head_dim) for heads in (block.heads, *[block.kv_heads] * 2)]
        require(found == expected, f"heads of {found} where its config says {expected}")
        window, sinks = options.pop("sliding_window", block.window), options.pop("s_aux", None)
        require((window or None) == block.window, "another window than its config says")
        scale, cap = options.pop("scaling", None), options.pop("softcap", None)
        for name, value in options.items():
            require(name in HARMLESS or value is None or value is False, f"attention with {name}")
        sinks = None if sinks is None else sinks.float()
        self._scorings.append(
            Scoring(scale or block.head_dim**-0.5, cap, None, block.window, sinks)
        )
        return torch.zeros_like(q.transpose(1, 2)).contiguous()
