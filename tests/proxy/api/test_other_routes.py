"""Models, health, tokenising, and the documents that describe the API."""

import re
from pathlib import Path

from support.api.served import CHAT, COMPLETIONS, HELLO
from support.models.checkpoints import BOS_ID


def test_models(api):
    listed = api.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in listed] == [
        ("tiny", 2048),
        ("alias", 2048),
    ]
    assert api.http.get("/v1/models/alias").json() == listed[1]
    assert api.http.get("/v1/models/some/other").json()["error"]["code"] == "model_not_found"


def test_health_and_cluster(api):
    assert api.http.get("/health").status_code == 200
    api.backend.healthy = False
    assert api.http.get("/health").status_code == 503
    assert api.http.get("/cluster").json() == {"workers": [{"id": "fake"}]}


def test_tokenize_and_back(bare):
    text = "Hello 세계"
    tokens = [BOS_ID, *bare.encode(text)]
    assert bare.whole("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": 2048,
        "tokens": tokens,
        "token_strs": bare.tokenizer.convert_ids_to_tokens(tokens),
    }
    assert bare.whole("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == tokens[1:]
    assert bare.whole("/detokenize", tokens=tokens) == {"prompt": f"<|begin|>{text}"}
    assert bare.whole("/detokenize", tokens=tokens, skip_special_tokens=True) == {"prompt": text}


def test_tokenize_and_detokenize_refuse_bad_input(api):
    assert api.refused("/tokenize")["param"] == "prompt"
    assert api.refused("/tokenize", prompt="a", messages=HELLO)["param"] == "prompt"
    assert api.refused("/detokenize", tokens=[416])["param"] == "tokens"


def test_openapi_describes_the_bodies(api):
    response = api.http.get("/openapi.json")
    paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', response.text)) <= schemas.keys()
    for path, required in ((COMPLETIONS, "prompt"), (CHAT, "messages"), ("/detokenize", "tokens")):
        body = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert schemas[body["$ref"].rpartition("/")[2]]["required"] == [required]
    assert '"422"' not in response.text


def test_the_docs_name_every_route_and_field(api):
    docs = Path(__file__).parents[3] / "docs"
    names = ("api", "responses", "messages", "structured-output", "tools")
    pages = [docs / f"{name}.md" for name in names]
    page = "".join(path.read_text() for path in pages if path.exists())
    document = api.http.get("/openapi.json").json()
    assert [path for path in document["paths"] if f"{path}`" not in page] == []
    for name, schema in document["components"]["schemas"].items():
        if name.endswith("Request") or name in ("StreamOptions", "StructuredOutputs"):
            assert [field for field in schema["properties"] if f"`{field}`" not in page] == []
