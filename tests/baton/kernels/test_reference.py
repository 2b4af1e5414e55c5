"""The torch path keeps to its device. Fake tensors on `meta` stand in for a GPU's."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from baton.engine import executor
from baton.engine.plan import Extent, PageCopy, Plan, Span
from baton.kernels.interface import Limits
from baton.kernels.reference import ReferenceBackend
from baton.kernels.sampling import sample
from baton.models.config import parse_config
from baton.models.families import qwen3
from baton.models.tensors import RandomTensors
from baton.models.weights import Loader
from baton_proto.v1.worker_pb2 import Sampling
from tests.support.checkpoints import SHAPE

PAGES = np.arange(4, dtype=np.int32)
EVERY_OPTION = Sampling(
    temperature=1, top_k=5, top_p=0.9, presence_penalty=1, logit_bias={3: 1}, top_logprobs=2
)
PLAN = Plan(
    [PageCopy(0, 0, 1, 3)],
    [
        Span(0, 0, 20, np.arange(20, dtype=np.int32), False, 20, [PAGES], EVERY_OPTION),
        Span(1, 4, 5, np.arange(5, dtype=np.int32), True, 3, [PAGES[::-1]], Sampling()),
    ],
)


def bfloat16_executor(device):
    backend = ReferenceBackend(torch.device(device), torch.bfloat16)
    config = parse_config(SHAPE | {"model_type": "qwen3", "attention_bias": True}, qwen3.DEFAULTS)
    model = qwen3.build(config, Loader(RandomTensors(), config, backend, 64, lambda count: None))
    return executor.ModelExecutor(
        model.forward,
        backend,
        sample,
        groups=model.state_groups("bfloat16", 16),
        pool_tokens=64,
        staging=np.zeros(4096, np.uint8),
        limits=Limits(32, 2, 64),
        vocab_size=config.vocab_size,
    )


class Operations(TorchDispatchMode):
    """Records each operation's name and its tensor operands."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operands = torch.utils._pytree.tree_leaves((args, kwargs))
        self.seen.append((str(func), [x for x in operands if isinstance(x, torch.Tensor)]))
        return func(*args, **kwargs or {})


def test_a_step_mixes_no_devices_and_reads_nothing_back_before_its_result(monkeypatch):
    monkeypatch.setattr(executor, "step_result", lambda draws, drawn: drawn)
    on_meta = bfloat16_executor("meta")
    with FakeTensorMode(allow_non_fake_inputs=True), Operations() as operations:
        drawn = on_meta.run(PLAN)
        on_meta.scatter([Extent(0, range(2, 5), PAGES, 0)])
        with pytest.raises(RuntimeError, match="device"):  # the check can fail
            drawn.logprobs + torch.ones(2)
    assert (drawn.tokens.device.type, drawn.top_logprobs.shape) == ("meta", (2, 2))
    mixed = [name for name, tensors in operations.seen if len({x.device for x in tensors}) > 1]
    assert mixed == ["aten.add.Tensor"]


def test_a_cpu_never_multiplies_in_bfloat16():
    on_cpu = bfloat16_executor("cpu")
    with Operations() as operations:
        on_cpu.run(PLAN)
    products = [tensors for name, tensors in operations.seen if "mm" in name or "attention" in name]
    assert {x.dtype for tensors in products for x in tensors} == {torch.float32}
