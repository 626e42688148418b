"""What becomes of each of SGLang's flags that is no setting of ours.

In the lists, `name` is a switch, `name=` takes a value and `name=...` several. `name=a|b` says that
these values ask for what Baton does anyway.
"""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["always", "notice", "refused"]

TABLE: list[tuple[Outcome, str, str]] = [
    ("always", "metrics are always on", "enable-metrics enable-metrics-for-all-schedulers"),
    ("always", "length histograms are always exported", "collect-tokens-histogram"),
    ("always", "usage always has the cached tokens", "enable-cache-report"),
    (
        "always",
        "sums and logits are always float32",
        "enable-fp32-lm-head triton-attention-reduce-in-fp32",
    ),
    ("always", "images are always prepared with Pillow", "disable-fast-image-processor"),
    ("always", "idle workers always sleep", "sleep-on-idle"),
    ("always", "a step always mixes prompts and decoding", "enable-mixed-chunk"),
    (
        "notice",
        "Baton has kernels of its own; see --kernel-backend",
        """attention-backend= prefill-attention-backend= decode-attention-backend= sampling-backend=
        mm-attention-backend= dsa-prefill-backend= dsa-decode-backend= dsa-topk-backend=
        fp8-gemm-backend= fp4-gemm-backend= moe-runner-backend= moe-a2a-backend= lora-backend=
        speculative-draft-attention-backend= speculative-moe-runner-backend=
        speculative-moe-a2a-backend= speculative-attention-mode= max-lora-chunk-size=
        disable-flashinfer-autotune flashinfer-mla-disable-ragged enable-fused-qk-norm-rope
        disable-flashinfer-cutlass-moe-fp4-allgather triton-attention-num-kv-splits=
        triton-attention-split-tile-size= disable-shared-experts-fusion disable-mla
        enable-torch-compile enable-torch-compile-debug-mode torch-compile-max-bs=""",
    ),
    (
        "notice",
        "Baton captures whole steps; see --cuda-graph-max-bs and --disable-cuda-graph",
        """cuda-graph-bs=... disable-cuda-graph-padding enable-profile-cuda-graph
        enable-cudagraph-gc disable-piecewise-cuda-graph enforce-piecewise-cuda-graph
        piecewise-cuda-graph-tokens=... piecewise-cuda-graph-compiler=
        piecewise-cuda-graph-max-tokens=""",
    ),
    (
        "notice",
        "it tunes SGLang's scheduler; ours takes --chunked-prefill-size and --max-running-requests",
        """prefill-max-requests= prefill-only-one-req enable-dynamic-chunking
        schedule-conservativeness= disable-overlap-schedule num-continuous-decode-steps=
        scheduler-recv-interval= disable-chunked-prefix-cache enable-prefill-delayer
        prefill-delayer-max-delay-passes= prefill-delayer-token-usage-low-watermark=
        prefill-delayer-queue-min-ratio= prefill-delayer-max-delay-ms=
        prefill-delayer-forward-passes-buckets=... prefill-delayer-wait-seconds-buckets=...
        num-reserved-decode-tokens= disaggregation-decode-polling-interval=""",
    ),
    (
        "notice",
        "it tunes how SGLang's ranks talk; docs/scaling.md says how Baton's do",
        """nccl-port= pp-async-batch-depth= enable-nccl-nvls enable-symm-mem enable-torch-symm-mem
        enable-mscclpp enable-p2p-check enable-flashinfer-allreduce-fusion
        enable-aiter-allreduce-fusion enable-attn-tp-input-scattered enable-two-batch-overlap
        enable-single-batch-overlap tbo-token-distribution-threshold= deepep-mode= deepep-config=
        enable-deepep-waterfill ep-dispatch-algorithm= moe-dense-tp-size= eplb-algorithm=
        eplb-rebalance-layers-per-chunk= eplb-min-rebalancing-utilization-threshold=
        expert-distribution-recorder-buffer-size=""",
    ),
    ("always", "each worker's own ranks always split its head", "enable-dp-lm-head"),
    ("always", "--ep-size always counts the experts' load", "enable-expert-distribution-metrics"),
    (
        "refused",
        "--ep-size always records sums, as `stat` does; for more, --enable-return-routed-experts",
        "expert-distribution-recorder-mode=stat|stat_approx",
    ),
    (
        "notice",
        "it tunes SGLang's memory pools; ours are one arena of equal blocks",
        """swa-full-tokens-ratio= disable-hybrid-swa-memory mamba-full-memory-ratio=
        mamba-scheduler-strategy= hicache-io-backend= hicache-mem-layout=""",
    ),
    (
        "notice",
        "Baton has a loader and models of its own; see --weight-cache-dir",
        """model-loader-extra-config={} weight-loader-disable-mmap
        weight-loader-prefetch-checkpoints weight-loader-prefetch-num-threads=
        offload-prefetch-step=""",
    ),
    (
        "notice",
        "it tunes SGLang's tokenizer; ours takes --tokenizer-worker-num",
        """enable-tokenizer-batch-encode disable-tokenizer-batch-decode
        enable-dynamic-batch-tokenizer dynamic-batch-tokenizer-batch-size=
        dynamic-batch-tokenizer-batch-timeout=""",
    ),
    ("always", "streaming sessions need no flag", "enable-streaming-session"),
    ("notice", "Baton's grammars are cached in memory", "disable-outlines-disk-cache"),
    (
        "refused",
        "Baton runs no code from a request; name your classes in --custom-logit-processors",
        "enable-custom-logit-processor",
    ),
    (
        "notice",
        "it tunes a feature that this version lacks, and requests for that feature get an error",
        "file-storage-path=",
    ),
    ("always", "adapters are always loaded beside the steps", "enable-lora-overlap-loading"),
    (
        "notice",
        "slots go to adapters in the order of the queue, and the least recently used one leaves",
        "lora-eviction-policy=lru lora-drain-wait-threshold=",
    ),
    (
        "always",
        "memory can always be released, and weights come back from their files",
        "enable-memory-saver enable-weights-cpu-backup enable-draft-weights-cpu-backup",
    ),
    (
        "notice",
        "every worker offers its weights, by the transport of --kv-transport",
        """remote-instance-weight-loader-send-weights-group-ports=...
        remote-instance-weight-loader-backend=
        remote-instance-weight-loader-start-seed-via-transfer-engine""",
    ),
    (
        "notice",
        "the tokenizer prepares each image once, and a worker caches its tower's output",
        """keep-mm-feature-on-device mm-max-concurrent-calls= enable-broadcast-mm-inputs-process
        mm-enable-dp-encoder enable-mm-global-cache enable-prefix-mm-cache""",
    ),
    (
        "notice",
        "NGRAM drafts one chain, from the longest match in the request's own tokens",
        """speculative-ngram-min-bfs-breadth= speculative-ngram-max-bfs-breadth=
        speculative-ngram-match-type= speculative-ngram-max-trie-depth=
        speculative-ngram-capacity=""",
    ),
    ("notice", "drafts are chains, not trees", "speculative-eagle-topk=1"),
    (
        "notice",
        "it tunes SGLang's own diagnostics; see /metrics, --enable-trace and /start_profile",
        """show-time-cost decode-log-interval= gc-warning-threshold-secs= soft-watchdog-timeout=
        enable-layerwise-nvtx-marker""",
    ),
    ("notice", "Baton warms up with one trial request; see --skip-server-warmup", "warmups="),
    (
        "notice",
        "KV moves over NIXL; see --kv-transport and --disaggregation-ib-device",
        "disaggregation-transfer-backend=nixl mooncake-ib-device=",
    ),
    ("notice", "workers find each other at --redis-url", "disaggregation-bootstrap-port="),
    (
        "refused",
        "a prompt is not split among ranks; --pp-size keeps several of its chunks in flight",
        "attn-cp-size=1 enable-dsa-prefill-context-parallel dsa-prefill-cp-mode=",
    ),
    (
        "refused",
        "ranks exchange activations as they are; leave the flag out",
        """enable-quant-communications deepep-dispatcher-output-dtype=auto
        flashinfer-mxfp4-moe-precision=default""",
    ),
    (
        "refused",
        "a group of ranks starts and ends as one; for more groups, raise --decode-workers",
        "moe-dp-size=1 elastic-ep-backend=none enable-elastic-expert-backup elastic-ep-rejoin",
    ),
    (
        "refused",
        "Baton calibrates nothing; serve what ModelOpt exports, or use --quantization",
        """modelopt-quant= modelopt-checkpoint-restore-path= modelopt-checkpoint-save-path=
        modelopt-export-path= quantize-and-serve rl-quant-profile=""",
    ),
    (
        "refused",
        "a config is read from the model's own folder; see --json-model-override-args",
        "decrypted-config-file= decrypted-draft-config-file=",
    ),
    (
        "refused",
        "a head drafts with one layer and all of its tokens; leave the flag out",
        "speculative-token-map= enable-multi-layer-eagle",
    ),
    (
        "refused",
        "only drafts that the model would have drawn are accepted; leave the flag out",
        "speculative-accept-threshold-single=1|1.0 speculative-accept-threshold-acc=1|1.0",
    ),
    (
        "refused",
        "Baton runs no tools itself; pass them as function tools, and run them in the client",
        "tool-server=",
    ),
    (
        "refused",
        "/v1/score computes a query once with no delimiter; leave the flag out",
        "multi-item-scoring-delimiter=",
    ),
    (
        "refused",
        "Baton has no service for the vision tower alone; --prefill-workers run it",
        "encoder-only language-only encoder-transfer-backend=auto encoder-urls=...",
    ),
    (
        "refused",
        "a vision tower is transformers' own; leave the flag out",
        "enable-precise-embedding-interpolation",
    ),
    (
        "refused",
        "a recurrent state is float32, which keeps it exact; leave the flag out",
        "mamba-ssm-dtype=float32",
    ),
    (
        "refused",
        "attention is always exact; --enable-hierarchical-cache makes room for more KV",
        """enable-double-sparsity ds-channel-config-path= ds-heavy-channel-num=32
        ds-heavy-token-num=256 ds-heavy-channel-type=qk ds-sparse-decode-threshold=4096
        hierarchical-sparse-attention-extra-config=""",
    ),
    (
        "refused",
        "Baton loads weights itself; send them to /update_weights_from_tensor, or its like",
        "checkpoint-engine-wait-weights-before-ready custom-weight-loader=...",
    ),
    (
        "refused",
        "Baton verifies no checksum list; pin a commit with --revision",
        "model-checksum=",
    ),
    (
        "refused",
        "a worker that restarts needs the checkpoint; --weight-cache-gb 0 avoids the packed copy",
        "delete-ckpt-after-loading",
    ),
    (
        "refused",
        "Baton chooses the layers itself: use --cpu-offload-gb",
        "offload-group-size=-1 offload-num-in-group=1 offload-mode=cpu",
    ),
    (
        "refused",
        "Baton has tiers of its own: use --enable-hierarchical-cache and --hicache-storage-backend",
        "enable-lmcache disaggregation-decode-enable-offload-kvcache",
    ),
    (
        "refused",
        "Baton does not partition a GPU; with --prefill-workers 1 two workers share one",
        "enable-pdmux pdmux-config-path= sm-group-num=8",
    ),
    (
        "refused",
        "Baton matches no trainer's rounding; --enable-deterministic-inference repeats its own",
        "rl-on-policy-target=",
    ),
    (
        "refused",
        "use --log-requests with --log-requests-format json and --log-requests-target FOLDER",
        "export-metrics-to-file export-metrics-to-file-dir=",
    ),
    (
        "refused",
        "Baton estimates no FLOPs; baton:computed_tokens_total counts its work",
        "enable-mfu-metrics",
    ),
    (
        "refused",
        "Baton has no such hook; see --crash-dump-folder, and `baton check` for the kernels",
        """custom-sigquit-handler= enable-nan-detection debug-tensor-dump-output-folder=
        debug-tensor-dump-layers=... debug-tensor-dump-input-file= debug-tensor-dump-inject""",
    ),
]

# Other names for some of those, and for some settings.
SPELLINGS = {
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "pipeline_parallel_size": "pp_size",
    "attention_context_parallel_size": "attn_cp_size",
    "moe_data_parallel_size": "moe_dp_size",
    "nccl_init_addr": "dist_init_addr",
    "file_storage_pth": "file_storage_path",
}

# Our settings that SGLang lacks. They must not make a prefix ambiguous that was clear there.
ONLY_OURS = frozenset(
    """weight_cache_dir weight_cache_gb prefill_workers decode_workers socket advertise_host
    redis_url worker_urls cluster_token cluster_certfile cluster_keyfile cluster_ca_certs
    cluster_generation
    drain_timeout log_format grpc_port ssl_certfile ssl_keyfile ssl_ca_certs max_pin_seconds handoff
    handoff_min_tokens wait_for_services failover_timeout first_token_timeout request_timeout
    client_timeout max_body_mb max_json_depth max_batch_answers max_n max_stop_strings
    max_extra_logprobs kernel_backend cpu_variant threads turn_file memory_gb local_workers
    kv_transport fill_timeout hicache_storage_dir hicache_storage_gb max_pinned_fraction worker_rank
    schedule_ageing_seconds cors_allow_origins grammar_timeout custom_logit_processors
    response_store_mb response_store_seconds session_store_mb session_timeout max_image_mb
    max_image_pixels max_media_mb allowed_media_domains allowed_media_networks
    allowed_local_media_path disable_adaptive_speculation state_dir prefill_tp_size
    decode_tp_size""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Foreign:
    outcome: Outcome
    reason: str
    takes: Literal["nothing", "one", "several"]
    harmless: tuple[str, ...]


def read_table() -> dict[str, Foreign]:
    flags = {}
    for outcome, reason, words in TABLE:
        for name, has_value, values in (word.partition("=") for word in words.split()):
            if not has_value:
                flag = Foreign(outcome, reason, "nothing", (str(outcome == "always").lower(),))
            elif values == "...":
                flag = Foreign(outcome, reason, "several", ())
            else:
                flag = Foreign(outcome, reason, "one", tuple(filter(None, values.split("|"))))
            flags[name.replace("-", "_")] = flag
    return flags


FOREIGN = read_table()
