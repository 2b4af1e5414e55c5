"""Stored responses: chains, retrieval, each key's privacy, and the store's bounds."""

import openai
import pytest
from openai.types.responses import ResponseItemList

from baton_router.api.openai_responses import routes
from baton_router.api.openai_responses.store import (
    MAX_IDLE_SECONDS,
    ResponseStore,
    StoredResponse,
    StoredTurn,
)
from baton_router.caller import Caller
from baton_router.errors import RequestError
from tests.router.api.openai_responses.client import (
    RESPONSES,
    WEATHER,
    call_text,
    create,
    prompt_text,
    responses_router,
    say,
    sdk,
    stream,
)
from tests.router.scripted import expect_error

ALICE, BOB = Caller("alice"), Caller("bob")


def put(store, caller, id, previous=None, size=10_000):
    turn = StoredTurn(previous, [id.encode().ljust(size)], [])
    store.put(caller, id, StoredResponse([b"{}"], turn))
    return turn


def is_stored(store, caller, id):
    try:
        return bool(store.get(caller, id))
    except RequestError:
        return False


async def test_a_previous_response_gives_the_same_prompt_as_its_items_or_references(router):
    say(router, "<think>Hm.</think>Sure." + call_text("weather", {"city": "Oslo"}))
    first = (await stream(router, instructions="Old.", tools=[WEATHER]))[-1]["response"]
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain"}
    await create(router, previous_response_id=first["id"], input=[result], tools=[WEATHER])
    chained = prompt_text(router)
    assert "Old." not in chained
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for items in (first["output"], references, [{"id": each["id"]} for each in references]):
        user = {"role": "user", "content": "Hi"}
        await create(router, input=[user, *items, result], tools=[WEATHER])
        assert prompt_text(router) == chained


async def test_a_stored_response_is_retrieved_listed_and_deleted(router):
    first = await create(router, input="One")
    second = await create(router, input="Two", previous_response_id=first["id"])
    async with router.http.get(f"{RESPONSES}/{second['id']}") as response:
        assert await response.json() == second
    async with router.http.get(f"{RESPONSES}/{second['id']}/input_items") as response:
        page = ResponseItemList.model_validate(await response.json(), strict=True)
    assert [item.content[0].text for item in page.data] == ["Two", "Hello", "One"]
    for query in ("limit=0", "limit=x", "order=up", "after=nothing"):
        url = f"{RESPONSES}/{second['id']}/input_items?{query}"
        assert (await expect_error(router.http.get(url)))["param"] == query.partition("=")[0]
    async with sdk(router) as client:
        items = client.responses.input_items.list(second["id"], order="asc", limit=2)
        assert [item.content[0].text async for item in items] == ["One", "Hello", "Two"]
        await client.responses.delete(first["id"])
        unstored = await create(
            router, input="Three", previous_response_id=second["id"], store=False
        )
        assert prompt_text(router).startswith("[user]One[assistant]Hello[user]Two")
        for id in (first["id"], unstored["id"]):
            with pytest.raises(openai.NotFoundError, match="several routers"):
                await client.responses.retrieve(id)


async def test_another_key_sees_a_response_as_it_sees_an_unknown_id(tmp_path):
    keys = {"api_key": ["alice-key", "bob-key"], "admin_api_key": "admin-key"}

    async def errors(client):
        reference = {"type": "item_reference", "id": response.output[0].id}
        found = []
        for attempt in (
            client.responses.retrieve(response.id),
            client.responses.input_items.list(response.id),
            client.responses.create(model="org/tiny", input="a", previous_response_id=response.id),
            client.responses.create(model="org/tiny", input=[reference]),
            client.responses.delete(response.id),
        ):
            with pytest.raises(openai.NotFoundError) as caught:
                await attempt
            found.append(caught.value.body)
        return found

    async with responses_router(tmp_path, **keys) as router, sdk(router, "alice-key") as alice:
        response = await alice.responses.create(model="org/tiny", input="Hi")
        seen = [await errors(alice.with_options(api_key=key)) for key in ("bob-key", "admin-key")]
        await alice.responses.delete(response.id)
        assert seen == [await errors(alice)] * 2


async def test_a_call_may_take_only_so_much_from_the_store(router, monkeypatch):
    first = await create(router)
    monkeypatch.setattr(routes, "MAX_HISTORY_BYTES", 600)
    error = await expect_error(router.send(RESPONSES, input="a", previous_response_id=first["id"]))
    assert error["param"] == "previous_response_id"
    error = await expect_error(router.send(RESPONSES, input=[{"id": first["output"][0]["id"]}] * 9))
    assert error["param"] == "input"


def test_a_chain_grows_linearly_and_outlives_its_root():
    store, turn = ResponseStore(max_bytes=1_100_000), None
    for index in range(100):
        turn = put(store, ALICE, str(index), turn)
    assert not is_stored(store, ALICE, "0")
    history = store.get(ALICE, "99").turn.history()
    assert [int(item) for item in history] == list(range(100))
    for id in map(str, range(100)):
        if is_stored(store, ALICE, id):
            store.delete(ALICE, id)
    assert store.num_bytes == 0


def test_a_turn_that_was_deleted_during_a_call_is_counted_again():
    store = ResponseStore()
    root = put(store, ALICE, "root")
    store.delete(ALICE, "root")
    put(store, ALICE, "next", root)
    assert store.num_bytes > 20_000


def test_a_busy_key_evicts_its_own_least_recently_used_responses():
    store = ResponseStore(max_bytes=100_000)
    for index in range(4):
        put(store, BOB, str(index))
    put(store, ALICE, "used")
    for index in range(50):
        put(store, ALICE, str(index))
        assert is_stored(store, ALICE, "used")
        assert store.num_bytes <= 100_000
    assert all(is_stored(store, BOB, str(index)) for index in range(4))
    assert not is_stored(store, ALICE, "0")


def test_a_response_expires_when_it_goes_unused():
    now = 0
    store = ResponseStore(clock=lambda: now)
    put(store, ALICE, "idle")
    put(store, ALICE, "used")
    now += MAX_IDLE_SECONDS
    store.get(ALICE, "used")
    now += 1
    assert [is_stored(store, ALICE, id) for id in ("idle", "used")] == [False, True]
