from support.api.fixtures import api, bare, fake_apis, serve_fake, tagged  # noqa: F401
from support.served_scenes import serve  # noqa: F401
