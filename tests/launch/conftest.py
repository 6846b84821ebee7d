import contextlib

import pytest

from support.network import Network, NoNamespaces


@pytest.fixture(scope="module")
def network():
    """With three hosts."""
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(Network())
            for name in ("alpha", "beta", "gamma"):
                network.add_host(name)
        except NoNamespaces as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        yield network
