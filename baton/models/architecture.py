"""The description of a model that a family makes from its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from baton.config.errors import StartupError

Activation = Literal["silu", "gelu_tanh", "gelu"]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: Activation
    tied_head: bool
    # transformers' rope_parameters. Without them, positions have a learned embedding.
    rope: Mapping[str, Any] | None
    gated: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    # Of "qkv", "out", "up" and "down".
    biased: tuple[str, ...] = ()

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs of a layer's linear maps."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "out": (self.width, self.heads * self.head_dim),
            "up": (self.mlp_width * (2 if self.gated else 1), self.width),
            "down": (self.width, self.mlp_width),
        }

    @property
    def layer_parameters(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.layer_matrices().values())

    @property
    def matrix_parameters(self) -> int:
        tables = self.vocab_size * (1 if self.tied_head else 2)
        tables += 0 if self.rope else self.max_positions
        return tables * self.width + self.layer_parameters * self.layers


@dataclass(frozen=True)
class Family:
    model_type: str
    # From the config with transformers' defaults, whose keys are attributes.
    describe: Callable[[Any], Architecture]
    # Each part's modules in a checkpoint, with spaces between those that are stacked into one.
    names: Mapping[str, str]
    # What a checkpoint may put before those names.
    prefix: str
    # Whether a layer's matrices are stored as [inputs, outputs].
    transposed: bool = False


def activation_named(name: str) -> Activation:
    require(name in ACTIVATIONS, f"the activation {name!r}")
    return ACTIVATIONS[name]


def require(supported: bool, feature: str) -> None:
    if not supported:
        raise StartupError(f"this model uses {feature}, which Baton does not support")
