import pytest

from tests.router.scripted import serving


@pytest.fixture
async def router(tmp_path):
    async with serving(tmp_path) as router:
        await router.join()
        yield router
