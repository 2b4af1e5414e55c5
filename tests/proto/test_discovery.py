import pytest

from baton_proto import discovery
from baton_proto.errors import StartupError


async def test_a_static_list_gives_its_addresses():
    assert await anext(discovery.watch("static://a:1, [::1]:2")) == {"a:1", "[::1]:2"}


@pytest.mark.parametrize("url", ["a:1", "static://", "static://a", "static://a:1,b:99999"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(StartupError, match="--discovery"):
        discovery.watch(url)
