from cluster.conftest import gates, text  # noqa: F401
