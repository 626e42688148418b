"""The least time that a machine's bandwidth and matmul rate allow a model."""

from dataclasses import dataclass

from baton.bench.shapes import Shape
from baton.models.architecture import Architecture


@dataclass(frozen=True)
class Roofline:
    model: Architecture
    value_bytes: int  # of a weight, and of a number in the KV cache
    bytes_per_s: float
    flops: float

    @property
    def _head_weights(self) -> int:
        return self.model.vocab_size * self.model.width

    @property
    def _kv_width(self) -> int:
        return 2 * self.model.kv_heads * self.model.head_dim

    def step_bytes(self, cached_tokens: int) -> int:
        per_layer = self.model.layer_parameters + self._kv_width * cached_tokens
        return self.value_bytes * (self.model.layers * per_layer + self._head_weights)

    def stream_flop(self, past: int, new: int) -> float:
        """To extend one stream of `past` tokens by `new`, and draw the next."""
        model = self.model
        mean_context = past + (new + 1) / 2
        whole_layer = model.layer_parameters + 2 * model.heads * model.head_dim * mean_context
        # Only the last token goes on to the head, so the others end at the last layer's KV.
        last_layer = whole_layer + (new - 1) * self._kv_width * model.width
        return 2 * ((model.layers - 1) * new * whole_layer + last_layer + self._head_weights)

    def step_seconds(self, streams: int, past: int, new: int, repeated: int = 0) -> float:
        """`repeated` of all the streams' past tokens are another's too, and are read once."""
        reading = self.step_bytes(streams * past - repeated) / self.bytes_per_s
        return max(reading, streams * self.stream_flop(past, new) / self.flops)

    def workload_seconds(self, shape: Shape) -> float:
        """Each prefix is computed once. Then the chats run in step, as many at once as may."""
        width = min(shape.concurrency or shape.chats, shape.chats)
        waves, rest = divmod(shape.chats, width)
        seconds = self.step_seconds(shape.groups, 0, shape.prefix_len) if shape.prefix_len else 0
        seconds += waves * self._wave_seconds(shape, width)
        return seconds + (self._wave_seconds(shape, rest) if rest else 0)

    def _wave_seconds(self, shape: Shape, chats: int) -> float:
        fewest_groups = -(-chats // shape.chats_per_group)
        repeated, seconds = (chats - fewest_groups) * shape.prefix_len, 0.0
        for turn in range(shape.turns):
            before, prompt = shape.prompt_len(turn), shape.prompt_len(turn + 1)
            seconds += self.step_seconds(chats, before, shape.input_len, repeated)
            for past in range(prompt, prompt + shape.output_len - 1):
                seconds += self.step_seconds(chats, past, 1, repeated)
        return seconds
