"""Keys, TLS, CORS and a path prefix, and the flags that set them."""

import ssl
from importlib.metadata import version

import httpx
import pytest
import trustme

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.http.config import Cors
from kvrelay.settings.operation import HttpOptions, http_config
from support.api import raw
from support.api.served import COMPLETIONS

PAGE = "https://app.example"


def statuses(api, key, prefix=""):
    """Of inference, the metrics, an admin route and the two probes."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    asked = [("POST", COMPLETIONS), ("GET", "/metrics"), ("POST", "/admin/echo")]
    asked += [("GET", "/health/live"), ("HEAD", "/health/ready")]
    return [
        api.http.request(method, prefix + path, json={"prompt": "a"}, headers=headers).status_code
        for method, path in asked
    ]


def test_by_default_the_api_keys_guard_all_but_the_probes(start):
    api = start(["one", "two"])
    assert statuses(api, None) == statuses(api, "three") == [401, 401, 401, 200, 200]
    assert statuses(api, "one") == statuses(api, "two") == [200] * 5


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "key"}, 200),
        ({"x-api-key": "key", "Authorization": "Bearer unused"}, 200),
        ({"x-api-key": "unused", "Authorization": "Bearer key"}, 200),
        ({"x-api-key": "Bearer key"}, 401),
        ({"x-api-key": "admin"}, 401),
        ({"x-api-key": "", "Authorization": "Basic key"}, 401),
    ],
)
def test_the_key_may_come_in_either_header(start, headers, status):
    api = start(["key"], admin_api_key="admin")
    assert api.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_an_unknown_route_or_method_is_named(start, prefix):
    api = start(root_path="/llm")

    def refusal(method, path):
        answer = api.http.request(method, prefix + path)
        return answer.status_code, answer.headers.get("allow"), answer.json()["error"]["message"]

    no_route = "This server has no route"
    assert refusal("POST", "/v1/embeddings") == (404, None, f"{no_route} POST /v1/embeddings.")
    both = f"{no_route} PUT /health. That path takes GET, HEAD."
    assert refusal("PUT", "/health") == (405, "GET, HEAD", both)
    for path in ("/completions", "/v1/v1/completions"):
        assert f"POST {path}. It has /v1/completions, so" in refusal("POST", path)[2]


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_metrics_can_be_public_and_admin_can_have_its_own_key(start, prefix):
    api = start(["user"], admin_api_key="admin", public_metrics=True, root_path="/llm")
    assert statuses(api, None, prefix) == [401, 200, 401, 200, 200]
    assert statuses(api, "user", prefix) == [200, 200, 401, 200, 200]
    assert statuses(api, "admin", prefix) == [401, 200, 200, 200, 200]


def test_an_admin_key_needs_no_api_key(start):
    assert statuses(start(admin_api_key="admin"), None) == [200, 200, 401, 200, 200]


def test_the_root_path_is_in_the_schema_and_in_redirects(start):
    api = start(root_path="/llm")
    assert api.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert api.http.get("/health/").headers["location"].endswith("/llm/health")
    assert api.http.get("/llm/llm/health").status_code == 404


def test_the_version(api):
    assert api.http.get("/version").json() == {"version": version("kvrelay")}


def test_only_allowed_origins_get_cors_headers_and_errors_have_them_too(start, api):
    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        before = server.http.options(COMPLETIONS, headers=asking)
        refused = server.http.post(COMPLETIONS, headers={"Origin": origin})
        return [answer.headers.get("access-control-allow-origin") for answer in (before, refused)]

    server = start(["key"], cors=Cors((PAGE,)))
    assert allowed(server, PAGE) == [PAGE, PAGE]
    assert allowed(server, "https://other.example") == allowed(api, PAGE) == [None, None]


def test_https_with_clients_certificates(start, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    files = {"ssl_certfile": str(tmp_path / "own"), "ssl_ca_certs": str(tmp_path / "ca")}
    tls = http_config(HttpOptions(**files, ssl_cert_reqs=2), None).tls
    silent = raw.connect(start(tls=tls, client_timeout_s=0.1).url)
    silent.settimeout(30)  # the library's own limit on a handshake is longer
    assert raw.until_closed(silent) == b""
    api = start(tls=tls)
    context = ssl.create_default_context(cafile=tmp_path / "ca")
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{api.url}/health", verify=context, trust_env=False)
    authority.issue_cert("client.example").configure_cert(context)
    body = {"prompt": "a", "stream": True}
    answer = httpx.post(api.url + COMPLETIONS, json=body, verify=context, trust_env=False)
    assert answer.text.endswith("data: [DONE]\n\n")


def test_origins_are_one_or_a_json_list():
    def origins(given):
        return http_config(HttpOptions(allowed_origins=given), None).cors.origins

    assert origins(PAGE) == (PAGE,) and origins(f'["*", "{PAGE}"]') == ("*", PAGE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"admin_api_key": " "}, "--admin-api-key is empty"),
        ({"admin_api_key": "key"}, "must differ"),
        ({"shutdown_timeout": float("nan")}, "--shutdown-timeout must be a finite"),
        ({"root_path": "llm"}, "--root-path"),
        ({"root_path": "/v1"}, "the server's own paths"),
        ({"root_path": "/a b"}, "--root-path"),
        ({"ssl_keyfile": __file__}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": "absent.pem"}, "no file 'absent.pem'"),
        ({"ssl_certfile": __file__}, "must be readable PEM"),
        ({"ssl_certfile": __file__, "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"allow_credentials": True}, "needs --allowed-origins"),
        ({"allowed_origins": "[1]"}, "JSON list of strings"),
        ({"allowed_origins": f"{PAGE}/"}, "not an origin"),
        ({"otlp_traces_endpoint": "ftp://host"}, "grpc://HOST:4317"),
        ({"otlp_traces_endpoint": "host:port"}, "grpc://HOST:4317"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        http_config(HttpOptions(**flags), "key")
