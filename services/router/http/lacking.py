"""SGLang's routes that Baton lacks. They say so, where a 404 would look like a wrong address."""

from baton.services.router.errors import RequestError

FEATURES = {
    "such route; use /v1/embeddings or /v1/score": "/v2/embed /v1/decisions /v1/systemone",
    "such dialect; use /v1/chat/completions": "/api/chat /api/generate /api/show /api/tags",
    "speech models": "/v1/audio/transcriptions /v1/realtime",
    "such route; use /update_weights_from_tensor or /get_weights_by_name": """/weights_checker
        /update_weights_from_ipc /begin_weight_update /end_weight_update /plugin_weight_update""",
    "such route; use --load-format remote_instance": """/init_weights_send_group_for_remote_instance
        /send_weights_to_remote_instance /remote_instance_transfer_engine_info
        /get_remote_instance_transfer_engine_info""",
    "snapshots of its processes": "/checkpoint/prepare /checkpoint/restore /checkpoint/status",
    "way to resize a group of ranks": "/scale_elastic_ep /is_scaling_elastic_ep",
    "corpora for NGRAM": "/add_external_corpus /remove_external_corpus /list_external_corpora",
    "such switch; flags set this at start-up": """/slow_down /set_internal_state /freeze_gc
        /set_trace_level /hicache/storage-backend /get_hicache_l3_cache_layout
        /unified-cache/external-linker /pd_role_switch /dumper""",
    "viewer for its API; open /openapi.json in one": "/docs /redoc",
}
LACKING = {path: feature for feature, paths in FEATURES.items() for path in paths.split()}


def refuse_if_lacking(path: str) -> None:
    """Also for a path below one of them."""
    for lacking, feature in LACKING.items():
        if f"{path}/".startswith(f"{lacking}/"):
            raise RequestError(None, f"{lacking}: this version of Baton has no {feature}", 501)
