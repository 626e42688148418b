"""The flags that spread a model over several devices."""

from dataclasses import dataclass

from baton.config.declaration import NOT_EMPTY, NOT_NEGATIVE, POSITIVE, UP_TO_A_DAY, Rule, flag


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    return host.strip("[]"), int(port) if port.isdecimal() else 0


def is_address(address: str) -> bool:
    host, port = split_address(address)
    return bool(host) and 0 < port < 65536 and "/" not in host


@dataclass(frozen=True)
class ParallelFlags:
    """Several devices"""

    tp_size: int = flag(1, "The ranks that split each layer of a worker.", POSITIVE)
    prefill_tp_size: int | None = flag(None, "For prefill workers, in place of that.", POSITIVE)
    decode_tp_size: int | None = flag(None, "For decode workers, in place of that.", POSITIVE)
    pp_size: int = flag(1, "A worker's pipeline stages, each of --tp-size ranks.", POSITIVE)
    pp_max_micro_batch_size: int | None = flag(
        None, "Requests that decode in one step of a pipeline; by default an even share.", POSITIVE
    )
    dp_size: int = flag(
        1, "Decode workers. With the next flag they divide --tp-size among them.", POSITIVE
    )
    enable_dp_attention: bool = flag(
        False, "Each of those workers has its own requests and KV, and all share the experts."
    )
    ep_size: int = flag(
        1, "Shares that the experts are dealt out in, among the --tp-size ranks.", POSITIVE
    )
    enable_ep_moe: bool = flag(False, "Makes --ep-size, if it is 1, equal to --tp-size.")
    enable_eplb: bool = flag(False, "Move experts between ranks by their load. Implies the last.")
    ep_num_redundant_experts: int = flag(
        0, "Room for so many further copies of busy experts, in each layer.", NOT_NEGATIVE
    )
    eplb_rebalance_num_iterations: int = flag(1000, "Steps from one move to the next.", POSITIVE)
    init_expert_location: str = flag(
        "trivial", "A file from /dump_expert_distribution_record to place experts by.", NOT_EMPTY
    )
    disable_custom_all_reduce: bool = flag(
        False, "Ranks on one CPU host use gloo, not shared memory."
    )
    nnodes: int = flag(1, "The machines that each worker's ranks are spread over.", POSITIVE)
    node_rank: int = flag(0, "This machine's number among them. 0 has the router.", NOT_NEGATIVE)
    dist_init_addr: str | None = flag(
        None, "`host:port` on machine 0, where ranks meet.", Rule("host:port", is_address)
    )
    dist_timeout: float = flag(1800.0, "Seconds that ranks wait for each other.", UP_TO_A_DAY)
