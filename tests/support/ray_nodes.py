"""Real Ray nodes. Ray listens on every interface, so they run only on a test's own hosts."""

import secrets
import sys

_TOKEN = secrets.token_hex(32)


def ray_env(host):
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(host.scratch),
        "RAY_ADDRESS": "",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


def start_node(host, head, cpus, gpus=0, env=None):
    """It is up once it has said "Ray runtime started", and ends with its host."""
    flags = [f"--address={head.address}:6379"]
    if host is head:
        flags = ["--head", "--port=6379", "--include-dashboard=false"]
    return host.start(
        *(sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *flags),
        *(f"--node-ip-address={host.address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"),
        *("--disable-usage-stats", "--object-store-memory=80000000"),
        f"--plasma-directory={host.scratch}",
        env={**ray_env(host), "RAY_enable_worker_prestart": "0", **(env or {})},
    )
