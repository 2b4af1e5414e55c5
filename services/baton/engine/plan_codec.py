"""Serializes plans as msgpack, for a tensor-parallel leader to send to its followers.

Grammar masks and matchers are not sent. A follower gets empty masks, and receives the tokens of
such a step from the leader's broadcast.
"""

from concurrent.futures import Future
from typing import Any, get_origin

import msgspec
import numpy as np
from msgspec.structs import replace

from baton.scheduler.plan import GrammarMasks, Plan
from baton_proto.v1.worker_pb2 import Sampling


def _encode_field(value: Any) -> Any:
    """Converts the types that msgspec does not know. All arrays in a plan are int32."""
    if isinstance(value, range):
        return value.start, value.stop
    if isinstance(value, Future):
        return True
    return value.SerializeToString() if isinstance(value, Sampling) else value.tobytes()


def _decode_field(field_type: type, data: Any) -> Any:
    if field_type is range:
        return range(*data)
    if get_origin(field_type) is Future:
        masks: Future[GrammarMasks] = Future()
        masks.set_result(GrammarMasks((), ()))
        return masks
    return Sampling.FromString(data) if field_type is Sampling else np.frombuffer(data, np.int32)


def encode_plan(plan: Plan) -> bytes:
    return _encode(replace(plan, draft_matchers={}) if plan.draft_matchers else plan)


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_field).encode
decode_plan = msgspec.msgpack.Decoder(Plan, dec_hook=_decode_field).decode
