"""Every flag, declared once. The parser, --help, docs/flags.md and /server_info come from here."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from baton.config.agent_flags import AgentFlags
from baton.config.declaration import (
    ANY_PORT,
    NOT_BLANK,
    NOT_EMPTY,
    NOT_NEGATIVE,
    POSITIVE,
    LogLevel,
    Rule,
    flag,
)
from baton.config.live_flags import AdapterFlags, WeightFlags
from baton.config.media_flags import MediaFlags
from baton.config.parallel_flags import ParallelFlags
from baton.config.router_flags import GatewayFlags, LimitFlags, MetricFlags
from baton.config.speculation_flags import SpeculationFlags
from baton.config.worker_flags import CacheFlags, EngineFlags, GpuFlags, QueueFlags

Role = Literal["router", "tokenizer", "prefill", "decode"]

Tier = Literal["device", "host", "storage"]
Quantization = Literal[
    "int4", "int8", "w8a8_int8", "fp8", "none", "gptq", "gptq_marlin", "awq", "awq_marlin",
    "moe_wna16", "w8a8_fp8", "modelopt", "modelopt_fp8", "compressed-tensors", "mxfp4", "gguf",
]  # fmt: skip
TorchaoRecipe = Literal[
    "int4wo-32", "int4wo-64", "int4wo-128", "int4wo-256", "int8wo", "int8dq", "fp8wo",
    "fp8dq-per_tensor", "fp8dq-per_row",
]  # fmt: skip


# Nearest first.
TIERS: tuple[Tier, ...] = ("device", "host", "storage")
DEFAULT_PORTS: dict[Role, int] = {
    "router": 30000,
    "tokenizer": 30010,
    "prefill": 30020,
    "decode": 30030,
}


@dataclass(frozen=True)
class ModelFlags:
    """Model"""

    model_path: str | None = flag(
        None,
        "Hugging Face id, folder, `s3://` or `gs://` prefix, or a GGUF file in one.",
        alias="model",
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub.")
    download_dir: str | None = flag(None, "Where downloads go, if not to the hub's cache.")
    load_format: Literal["auto", "safetensors", "pt", "gguf", "dummy", "remote_instance"] = flag(
        "auto",
        "`pt` reads `.bin` files, as `auto` does if there are no others. `dummy` is random, "
        "and `remote_instance` takes a running worker's.",
        otherwise="convert the weights to safetensors or GGUF",
    )
    model_impl: Literal["auto", "baton", "sglang", "transformers"] = flag(
        "auto",
        "Whose code runs the model. `auto` is Baton's if it has the family; `sglang` is `baton`.",
    )
    is_embedding: bool = flag(
        False, "Serve a language model's embeddings. Encoders and classifiers need no flag."
    )
    dtype: Literal["auto", "bfloat16", "float32", "float", "float16", "half"] = flag(
        "auto",
        "Of weights and KV. `auto` is the checkpoint's, or else bfloat16: "
        "a CPU refuses float16, and a GPU float32.",
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2", "bfloat16", "bf16"] = flag(
        "auto",
        "`auto` is --dtype. fp8 takes the checkpoint's scales, if it has them.",
        otherwise="--enable-hierarchical-cache also holds more",
    )
    quantization: Quantization = flag(
        "none",
        "The first four quantize the weights as they are loaded. "
        "A quantized checkpoint needs no flag, but may be named.",
        otherwise="docs/quantization.md lists the schemes",
    )
    torchao_config: TorchaoRecipe | None = flag(
        None, "Another way to say --quantization. `int4wo-N` has N inputs to a scale."
    )
    quantization_param_path: str | None = flag(
        None, "A JSON file of scales for fp8 KV, in place of the checkpoint's.", NOT_EMPTY
    )
    context_length: int | None = flag(None, "Overrides the model's own.", POSITIVE)
    json_model_override_args: dict[str, Any] | None = flag(None, "Merged over config.json.")
    weight_cache_dir: str | None = flag(
        None,
        "Where packed weights are kept, if not in `$XDG_CACHE_HOME/baton` or `~/.cache/baton`.",
    )
    weight_cache_gb: float = flag(
        64.0, "Cap on packed weights. At 0 each worker packs its own in memory.", NOT_NEGATIVE
    )


@dataclass(frozen=True)
class TokenizerFlags:
    """Tokenizer"""

    tokenizer_path: str | None = flag(None, "Id or folder of the tokenizer, if not the model's.")
    tokenizer_mode: Literal["auto", "slow"] = flag(
        "auto", "`slow` needs a model for which transformers still has a slow tokenizer."
    )
    skip_tokenizer_init: bool = flag(False, "No tokenizer: token ids in and out.")
    trust_remote_code: bool = flag(False, "Run tokenizer code that comes with the model.")
    chat_template: str | None = flag(
        None, "A Jinja file, or a built-in name: `chatml`, `llama-3-instruct`."
    )
    hf_chat_template_name: str | None = flag(None, "One of the tokenizer's named templates.")


@dataclass(frozen=True)
class ClusterFlags:
    """All services"""

    host: str = flag("127.0.0.1", "The address to listen on.", NOT_EMPTY)
    port: int | None = flag(
        None,
        "By default 30000; 30010, 30020 and 30030 for a lone tokenizer, prefill and decode, "
        "which take any free port for 0.",
        ANY_PORT,
    )
    socket: str | None = flag(None, "A Unix socket for a lone service, in place of a port.")
    advertise_host: str | None = flag(None, "The name under which other machines reach this one.")
    redis_url: str | None = flag(None, "The Redis at which services meet.", secret=True)
    worker_urls: tuple[str, ...] = flag(
        (), "`host:port` of each tokenizer and worker, for a router without Redis."
    )
    cluster_token: str | None = flag(
        None,
        "The secret that all services share. `baton serve` makes one if none is given.",
        Rule("16 characters or more", lambda token: len(token.strip()) >= 16),
        secret=True,
    )
    cluster_generation: str = flag(
        "", "Services with one token meet only if this is equal too. They share stored responses."
    )
    cluster_certfile: str | None = flag(
        None, "For mutual TLS between services: a certificate for the name `baton`.", NOT_EMPTY
    )
    cluster_keyfile: str | None = flag(None, "That certificate's key.", NOT_EMPTY)
    cluster_ca_certs: str | None = flag(None, "Who signs the services' certificates.", NOT_EMPTY)
    drain_timeout: float = flag(30.0, "Seconds that requests get after SIGTERM.", NOT_NEGATIVE)
    watchdog_timeout: float = flag(
        300.0, "Seconds that a step may last before its service exits.", POSITIVE
    )
    log_level: LogLevel = flag("info", "Of all services.")
    log_format: Literal["text", "json"] = flag("text", "`json` writes an object on each line.")
    enable_trace: bool = flag(False, "Send an OpenTelemetry trace of each request.")
    otlp_traces_endpoint: str = flag(
        "localhost:4317", "The collector, for OTLP over gRPC; `https://` uses TLS.", NOT_BLANK
    )


@dataclass(frozen=True)
class LauncherFlags:
    """Topology of `baton serve`"""

    prefill_workers: int | None = flag(
        None,
        "With none, decode computes prompts itself. By default 1, or 0 if no GPU is left for it.",
        NOT_NEGATIVE,
    )
    decode_workers: int = flag(
        1, "Each has its own KV pool. A model that does not generate can do with 0.", NOT_NEGATIVE
    )
    tokenizer_worker_num: int = flag(1, "Tokenizer services.", POSITIVE)
    disaggregation_mode: Literal["null", "prefill", "decode"] = flag(
        "null", "Start only a worker of this role, which joins the cluster at --redis-url."
    )


@dataclass(frozen=True)
class Settings(
    ModelFlags,
    LauncherFlags,
    ClusterFlags,
    GatewayFlags,
    MetricFlags,
    LimitFlags,
    TokenizerFlags,
    AgentFlags,
    MediaFlags,
    EngineFlags,
    ParallelFlags,
    CacheFlags,
    QueueFlags,
    SpeculationFlags,
    AdapterFlags,
    WeightFlags,
    GpuFlags,
):
    def port_for(self, role: Role) -> int:
        port = DEFAULT_PORTS[role] if self.port is None else self.port
        return port + 1 if role == "router" and self._grpc_goes_first else port

    @property
    def public_grpc_port(self) -> int:
        return self.grpc_port or self.port_for("router") + (-1 if self._grpc_goes_first else 1)

    @property
    def _grpc_goes_first(self) -> bool:
        return self.grpc_mode and not self.grpc_port and self.port != 0

    @property
    def has_priorities(self) -> bool:
        return self.enable_priority_scheduling or self.schedule_policy == "priority"

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb << 20

    def redacted(self) -> dict[str, Any]:
        values = {f: getattr(self, f.name) for f in fields(self)}
        return {f.name: "***" if v and f.metadata["secret"] else v for f, v in values.items()}


GROUPS = Settings.__bases__
