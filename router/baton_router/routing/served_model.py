"""Checks that each worker has loaded the model that the router serves."""

import xxhash

from baton_common.model_identity import RANDOM_WEIGHTS
from baton_proto.v1.worker_pb2 import ModelIdentity


class ServedModel:
    """The identity of the router's model, against which joining workers are checked.

    The router knows the config, the tokenizer, and either the hub revision or a sampled hash of the
    weight files. Only workers read all the weights, so the first matching worker fixes the full
    hash. The dtype, the KV format and the transport are not part of the identity, and may differ.
    """

    def __init__(self, identity: ModelIdentity) -> None:
        self._identity = identity
        self._weights = ""
        self.system_fingerprint = ""  # for the OpenAI API; known once a worker has joined

    def find_mismatch(self, theirs: ModelIdentity) -> str | None:
        """Returns how a joining worker's model differs, or None if the worker may serve."""
        ours = self._identity
        if ours.config and theirs.config != ours.config:
            return (
                f"its config.json differs from that of the router's {ours.name}, "
                "or its --json-model-override-args do"
            )
        if ours.tokenizer and theirs.tokenizer != ours.tokenizer:
            return f"its tokenizer differs from that of the router's {ours.name}"
        # Skip the revision check if the weights are the ones being served, because a new commit may
        # have changed only the model card.
        if theirs.weights and theirs.weights != self._weights:
            if difference := self._compare_weights(theirs):
                return difference
            self._weights = theirs.weights
        identity = f"{ours.config} {ours.tokenizer} {self._weights}".encode()
        self.system_fingerprint = f"fp_{xxhash.xxh3_64_hexdigest(identity)}"
        return None

    def _compare_weights(self, theirs: ModelIdentity) -> str | None:
        ours = self._identity
        if (theirs.weight_files == RANDOM_WEIGHTS) != (ours.weight_files == RANDOM_WEIGHTS):
            return "it differs from the router in --load-format dummy"
        if ours.revision and theirs.revision and ours.revision != theirs.revision:
            return f"it has revision {theirs.revision}, and the router has {ours.revision}"
        if ours.weight_files and ours.weight_files != theirs.weight_files:
            return f"its weights differ from those that {ours.name} had when the router started"
        if self._weights:
            return "its weights differ from those of the workers that joined before it"
        if ours.revision and not (theirs.revision or ours.weight_files):
            return (
                f"the router cannot tell whether its folder holds {ours.name}; "
                "give both the same --model-path"
            )
        return None
