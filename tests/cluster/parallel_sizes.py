"""What the tests ask of a cluster whose workers have several ranks."""

import psutil

from cluster.test_against_transformers import assert_greedy_matches
from support.cluster import until

_OTHER_ROLE = {"prefill": "decode", "decode": "prefill"}


def size_flags(prefill, decode):
    return [
        *("--prefill-tensor-parallel-size", prefill, "--decode-tensor-parallel-size", decode),
        *("--prefill-max-num-batched-tokens", 37),
    ]


def pids(worker):
    return [worker["pid"], *(rank["pid"] for rank in worker["followers"])]


def living(pids):
    """An orphan stays a zombie where the first process reaps nothing."""

    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, pids))


def arrange(cluster, prefill_size, decode_size):
    """Swap the two workers' roles, if that is what gives these sizes."""

    def sizes():
        return {worker["role"]: len(pids(worker)) for worker in cluster.workers()}

    wanted = {"prefill": prefill_size, "decode": decode_size}
    cluster.wait_ready(2)
    if sizes() != wanted:
        for worker in cluster.workers():
            route = f"/admin/workers/{worker['id']}/role"
            cluster.http.post(route, json={"role": _OTHER_ROLE[worker["role"]]}).raise_for_status()
    until(lambda: sizes() == wanted, f"the sizes {wanted}", 20)
    cluster.wait_ready(2)


def assert_hand_over_matches_transformers(cluster, prompt, bounded_blocks=0):
    """The decode worker computes none of the prompt, so all rests on the KV that it was sent."""
    (before,) = cluster.workers("decode")
    assert_greedy_matches(cluster, prompt, 24)
    cluster.wait_clean()
    (after,) = cluster.workers("decode")
    assert after["tokens_prefilled"] == before["tokens_prefilled"]
    blocks = -(-len(prompt) // after["block_size"])
    size_bytes = blocks * after["block_bytes"] + bounded_blocks * after["bounded_block_bytes"]
    assert after["kv_bytes_received"] - before["kv_bytes_received"] == size_bytes
    assert {worker["block_bytes"] for worker in cluster.workers()} == {after["block_bytes"]}
