"""The OpenAPI document covers every route and matches the responses, and no input gets a 5xx."""

import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

from baton_router.api.app import ROUTES, make_app
from baton_router.api.openapi import openapi_document
from tests.support.cluster import Cluster, environment


def test_every_route_is_described():
    routes = make_app(Mock(settings=Mock(allowed_origins=()))).router.routes()
    served = {route.resource.canonical.replace("/get_", "/") for route in routes}
    assert served == openapi_document(ROUTES, "0")["paths"].keys()


def test_each_operation_declares_its_path_parameters_and_its_protocols_error():
    document = openapi_document(ROUTES, "0")
    assert document["components"]["securitySchemes"]["x-api-key"]["name"] == "x-api-key"
    for path, operations in document["paths"].items():
        for operation in operations.values():
            names = [parameter["name"] for parameter in operation.get("parameters", [])]
            assert names == re.findall(r"\{(\w+)\}", path)
            error = operation["responses"]["default"]["content"]["application/json"]["schema"]
            assert error["$ref"].endswith("/ErrorResponse") != path.startswith("/v1/messages")


@pytest.mark.parametrize("phases", ["fuzzing", pytest.param("coverage", marks=pytest.mark.full)])
def test_schemathesis_finds_no_server_error_and_no_other_shape(tiny_model, tmp_path, phases):
    with Cluster(tiny_model, "--context-length", 128) as cluster:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster.url}/openapi.json"]
        command += "--checks", "not_a_server_error,response_schema_conformance"
        command += "--phases", phases, "--max-examples", "25", "--suppress-health-check", "all"
        done = subprocess.run(
            command, cwd=tmp_path, env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 150
        cluster.post("/flush_cache", {})  # A session that it has left open holds KV.
        cluster.wait_clean()
        assert "Traceback" not in cluster.log()
