"""The proxy's side of the cluster: members, links, routing and failover."""
