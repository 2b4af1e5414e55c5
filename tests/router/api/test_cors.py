"""A web page can call the router only from an origin that is allowed."""

import re

import pytest

from baton_router.api.app import ROUTES
from tests.router.scripted import CHAT, PROMPTS, expect_error, serving

PAGE = "http://localhost:34090"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
async def test_a_foreign_page_can_neither_flush_nor_abort_nor_generate(router, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    for method, path, body in (
        ("POST", "/flush_cache", ""),
        ("GET", "/flush_cache", ""),
        ("POST", "/abort_request", '{"abort_all": true}'),
        ("POST", "/generate", '{"text": "Hi"}'),
    ):
        error = await expect_error(
            router.http.request(method, path, data=body, headers=headers), 403
        )
        assert error["code"] == "origin_not_allowed"
    assert router.worker.flushed == router.worker.submits == []


async def test_an_image_or_a_link_cannot_flush_but_a_script_can(router):
    browser = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"}
    await expect_error(router.http.get("/flush_cache", headers=browser), 403)
    assert not router.worker.flushed
    async with router.http.get("/flush_cache") as response:
        assert (response.status, router.worker.flushed) == (200, [None])


@pytest.mark.parametrize(
    ("host", "keys", "status"),
    [
        ("127.0.0.1:8000", [], 200),
        ("[::1]:8000", [], 200),
        ("localhost:8000", [], 200),
        ("chat.example", ["k"], 200),
        ("rebound.example", [], 403),
    ],
)
async def test_a_page_of_the_routers_own_origin_is_served_unless_a_domain_could_fake_it(
    tmp_path, host, keys, status
):
    headers = {"Host": host, "Origin": f"http://{host}", "X-Api-Key": "k"}
    async with (
        serving(tmp_path, api_key=keys) as router,
        router.http.post("/flush_cache", headers=headers) as response,
    ):
        assert response.status == status


@pytest.mark.parametrize("allowed", [PAGE, "*"])
async def test_an_allowed_page_gets_its_preflight_its_stream_and_its_errors(tmp_path, allowed):
    async with serving(tmp_path, api_key="k", allowed_origins=allowed) as router:
        await router.join()
        async with router.http.options(CHAT, headers=PREFLIGHT | {"Origin": PAGE}) as response:
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
            assert "authorization" in response.headers["Access-Control-Allow-Headers"].lower()
        body = PROMPTS[CHAT] | {"stream": True, "max_tokens": 2}
        for key, status in ("k", 200), ("wrong", 401):
            headers = {"Origin": PAGE, "X-Api-Key": key}
            async with router.http.post(CHAT, json=body, headers=headers) as response:
                assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
                    status,
                    PAGE,
                )
        body = {"input": "Hi", "tools": [{"type": "web_search"}], "max_output_tokens": 1}
        headers = {"Origin": PAGE, "X-Api-Key": "k"}
        async with router.http.post("/v1/responses", json=body, headers=headers) as response:
            assert "X-Baton-Ignored-Tools" in response.headers["Access-Control-Expose-Headers"]
        other = PREFLIGHT | {"Origin": "https://other.example"}
        async with router.http.options(CHAT, headers=other) as response:
            assert response.status == (200 if allowed == "*" else 403)


async def test_the_preflight_of_every_api_route_allows_the_headers_of_both_browser_sdks(tmp_path):
    names = {"authorization", "content-type", "openai-organization", "x-stainless-retry-count"}
    names |= {"x-api-key", "anthropic-version", "anthropic-beta"}
    names |= {"anthropic-dangerous-direct-browser-access"}
    asked = {"Origin": PAGE, "Access-Control-Request-Headers": ",".join(names)}
    async with serving(tmp_path, api_key="k", allowed_origins=PAGE) as router:
        for route in (route for route in ROUTES if route.path.startswith("/v1/")):
            path = re.sub(r"\{.*?\}", "x", route.path)
            headers = asked | {"Access-Control-Request-Method": route.method}
            async with router.http.options(path, headers=headers) as response:
                assert response.status == 200, route.endpoint
                allowed = response.headers["Access-Control-Allow-Headers"]
                assert set(allowed.lower().split(",")) == names
