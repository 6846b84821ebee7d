"""The proxy's side of the cluster: workers, links, routing and failover."""
