"""The route that changes a worker's role."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from kvrelay.common.config import Role
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.cluster.cluster import Cluster


class RoleChange(BaseModel):
    role: Role


def add_admin_routes(app: FastAPI, cluster: Cluster) -> None:
    @app.post("/admin/workers/{worker_id}/role")
    async def set_role(worker_id: str, change: RoleChange) -> dict[str, Any]:
        """Change a worker's role. It keeps its weights and its cache, and no request fails."""
        worker = next((w for w in cluster.workers.all() if w.id == worker_id), None)
        if worker is None:
            raise ApiError(404, f"There is no worker {worker_id!r}.", param="worker_id")
        if worker.draining:
            raise ApiError(409, f"Worker {worker_id} is draining.", param="worker_id")
        cluster.set_role(worker, change.role)
        return worker.describe()
