"""The `router` fixture: a scripted router whose model reasons and calls tools."""

import pytest

from tests.router.api.openai_responses.client import responses_router


@pytest.fixture
async def router(tmp_path):
    async with responses_router(tmp_path, failover_timeout=0.1) as router:
        yield router
