"""The gRPC service `baton.v1.Inference`, and the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Struct
from grpc_health.v1 import health as standard_health
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton_common.grpc_server import GrpcHealthService, new_grpc_server
from baton_proto.v1 import inference_pb2 as proto
from baton_proto.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from baton_router.api.body import MAX_REQUEST_BYTES, JsonBody
from baton_router.api.grpc import conversion
from baton_router.api.grpc.interceptor import ClientLimitsInterceptor, Context, abort_call
from baton_router.api.responses import record_error
from baton_router.api.sglang.tokenize import make_tokenize_fn, parse_detokenize
from baton_router.api.state import ApiState
from baton_router.caller import Caller
from baton_router.input.text_pool import PARSE_SPEEDUP

SERVICE_NAME = proto.DESCRIPTOR.services_by_name["Inference"].full_name
_GRPC_OPTIONS = {
    "grpc.max_concurrent_streams": 4096,  # for each connection; a client queues further calls
    # An idle connection is asked to close, and its client reconnects when it needs to.
    "grpc.max_connection_idle_ms": 60_000,
    # With this probe on, gRPC grows each call's window to megabytes, and buffers unread messages.
    "grpc.http2.bdp_probe": 0,
    # A client may ping every 10 s, with or without calls. The limit leaves room for delayed pings.
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.keepalive_permit_without_calls": 1,
}


def make_grpc_server(state: ApiState) -> tuple[grpc.aio.Server, GrpcHealthService]:
    """Returns the unbound server, and its health service, whose `keep_current` the caller runs."""
    health, interceptor = state.health, ClientLimitsInterceptor(state)
    server = new_grpc_server(MAX_REQUEST_BYTES, _GRPC_OPTIONS, [interceptor])
    add_InferenceServicer_to_server(_InferenceService(state), server)
    probes = {"": health.is_healthy, SERVICE_NAME: health.is_healthy}
    health_service = GrpcHealthService({**probes, "ready": health.is_ready, "live": lambda: True})
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    names = [SERVICE_NAME, standard_health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server, health_service


class _InferenceService:
    """The methods of `baton.v1.Inference`, which `inference.proto` documents."""

    def __init__(self, state: ApiState) -> None:
        self._state, self._pipeline = state, state.pipeline

    async def Generate(self, message: proto.GenerateRequest, context: Context) -> None:
        async with self._handle_call(context) as caller:
            num_bytes = self._check_request(message)
            parse = partial(conversion.parse_generate_request, message, num_bytes)
            id, requests = await self._pipeline.text_pool.run(num_bytes // PARSE_SPEEDUP, parse)
            with await self._pipeline.start(id, requests, caller) as stream:
                async for delta in stream:
                    await _write(context, conversion.to_generate_reply(delta))

    async def Abort(self, message: proto.AbortRequest, context: Context) -> proto.AbortReply:
        async with self._handle_call(context, is_new_work=False) as caller:
            count = self._pipeline.abort(caller, message.rid, abort_all=message.abort_all)
        return proto.AbortReply(aborted=count)

    async def Tokenize(
        self, message: proto.TokenizeRequest, context: Context
    ) -> proto.TokenizeReply:
        pipeline = self._pipeline
        async with self._handle_call(context):
            num_bytes, limits = self._check_request(message.request), pipeline.worker_pool.limits()
            add_special = message.add_special_tokens or not message.HasField("add_special_tokens")

            def tokenize() -> dict[str, Any]:
                prompt = conversion.parse_text_prompt(message.request)
                return make_tokenize_fn(pipeline, prompt, num_bytes, add_special)(limits)

            result = await pipeline.text_pool.run(num_bytes, tokenize)
        return proto.TokenizeReply(tokens=result["tokens"])

    async def Detokenize(
        self, message: proto.DetokenizeRequest, context: Context
    ) -> proto.DetokenizeReply:
        async with self._handle_call(context):
            limits = self._pipeline.worker_pool.limits()
            conversion.check_num_items(len(message.tokens), limits.context_length)
            fields = {field.name: value for field, value in message.ListFields()}
            body = JsonBody(fields | {"tokens": list(message.tokens)}, message.ByteSize(), {})
            cost, detokenize = parse_detokenize(self._pipeline, body)
            result = await self._pipeline.text_pool.run(cost, partial(detokenize, limits))
        return proto.DetokenizeReply(text=result["text"])

    async def FlushCache(self, _: object, context: Context) -> proto.FlushCacheReply:
        async with self._handle_call(context, is_new_work=False) as caller:
            await self._pipeline.flush_cache(caller)
        return proto.FlushCacheReply()

    async def GetModelInfo(self, _: object, context: Context) -> Struct:
        async with self._handle_call(context, is_new_work=False):
            info = self._state.model_info()
        return ParseDict(info, Struct())

    async def GetServerInfo(self, _: object, context: Context) -> Struct:
        async with self._handle_call(context, is_new_work=False):
            info = self._state.server_info()
        return ParseDict(info, Struct())

    async def OpenSession(
        self, message: proto.OpenSessionRequest, context: Context
    ) -> proto.OpenSessionReply:
        async with self._handle_call(context) as caller:
            id = self._pipeline.sessions.table_for(caller).open(
                message.session_id if message.HasField("session_id") else None,
                streaming=message.streaming,
                timeout=message.timeout if message.HasField("timeout") else None,
            )
        return proto.OpenSessionReply(session_id=id)

    async def CloseSession(
        self, message: proto.CloseSessionRequest, context: Context
    ) -> proto.CloseSessionReply:
        async with self._handle_call(context, is_new_work=False) as caller:
            self._pipeline.sessions.close(
                caller, message.session_id, close_all=message.close_all, owner=message.owner
            )
        return proto.CloseSessionReply()

    async def ListSessions(self, _: object, context: Context) -> Struct:
        async with self._handle_call(context, is_new_work=False) as caller:
            sessions = self._pipeline.sessions.describe(caller)
        return await asyncio.to_thread(ParseDict, {"sessions": sessions}, Struct())

    @asynccontextmanager
    async def _handle_call(
        self, context: Context, *, is_new_work: bool = True
    ) -> AsyncIterator[Caller]:
        """Yields the authenticated caller, and turns an exception into the call's status.

        A draining router rejects new work, and waits for the new work that it has accepted.
        """
        try:
            caller = self._state.keys.identify_grpc(context.invocation_metadata())
            with self._state.health.track_request() if is_new_work else nullcontext():
                yield caller
        except ConnectionError:
            return
        except Exception as error:
            await abort_call(context, record_error(error, self._pipeline.metrics))

    def _check_request(self, message: proto.GenerateRequest) -> int:
        """Checks the request's model and list sizes, and returns its size in bytes."""
        self._pipeline.check_model(message.model if message.HasField("model") else None)
        conversion.check_request_size(message, self._pipeline.worker_pool.limits().context_length)
        return message.ByteSize()


async def _write(context: Context, reply: proto.GenerateReply) -> None:
    try:
        await context.write(reply)
    except grpc.aio.BaseError as error:  # The client has gone, and gRPC has yet to cancel the task.
        raise ConnectionError from error
