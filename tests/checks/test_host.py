"""The host benchmark's parts work together. Its figures are for benchmarks, not for tests."""

import asyncio

from kvrelay.checks import host
from kvrelay.checks.null_cluster import Pace, null_cluster
from support.models.checkpoints import SMOLLM


def test_a_null_cluster_streams_every_token_and_reports_its_costs(tmp_path):
    model = host._with_long_context(SMOLLM, tmp_path)

    async def measure():
        async with null_cluster(model, host._engine(4, 2048), Pace(0.005)) as cluster:
            whole_ms, proxy_ms = await host._ttft_ms(cluster, host._texts(model, 64, 3))
            assert 0 < proxy_ms < whole_ms
            assert (await host._steady(cluster, 4, 32, 0.5)).step_ms > 0
            decode_worker = await cluster.decode_worker()
            assert decode_worker["kv_bytes_received"] > 0 and decode_worker["tokens_prefilled"] == 0

    asyncio.run(measure())
