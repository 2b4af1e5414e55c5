"""Tool calls with `separate_reasoning` off, and the size of command batches for workers."""

import asyncio

from baton_proto.rpc import INTERNAL_MESSAGE_BYTES
from baton_proto.v1.worker_pb2 import Command, Submit
from baton_router.output.tool_call_formats import HERMES
from tests.router.api.test_tools import CALLS, THINKING, router_with_worker, set_output, tools
from tests.router.scripted import CHAT


async def test_calls_are_parsed_after_reasoning_that_stays_in_the_content(tmp_path):
    async with router_with_worker(tmp_path, template=THINKING) as router:
        reasoning = "<think>\nPerhaps a <tool_call> for the clock.\n</think>"
        set_output(router, f"{reasoning}\n\n{HERMES.render(CALLS[1:])}")
        response = await router.post(CHAT, tools=tools(), separate_reasoning=False)
        message = response["choices"][0]["message"]
        assert [call["function"]["name"] for call in message["tool_calls"]] == ["clock"]
        assert message["content"] == reasoning


async def test_long_prompts_sent_at_once_stay_within_the_grpc_message_limit(router):
    (worker,), sizes = router.worker_pool.handles, []

    async def send(commands):
        sizes.extend([commands.ByteSize()] * len(commands.commands))

    router.worker.send = send
    await asyncio.sleep(0.6)  # Let a heartbeat end the call to the original `send`.
    command = Command(submit=Submit(tokens=bytes(INTERNAL_MESSAGE_BYTES // 127)))
    for _ in range(128):
        worker.send(command)
    while len(sizes) < 128:
        await asyncio.sleep(0.01)
    assert max(sizes) < INTERNAL_MESSAGE_BYTES
