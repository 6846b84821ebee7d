"""What the cluster is doing: Prometheus metrics, the status report and the dashboard."""
