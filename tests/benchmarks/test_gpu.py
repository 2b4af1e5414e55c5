import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import shapes
from benchmarks.gpu import prefill_flops
from benchmarks.ranks import worker_settings
from benchmarks.timed_engine import TimedEngine


def test_the_counted_products_and_bytes_are_those_that_a_step_has(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    settings = worker_settings(device="cpu", kernel_backend="reference", max_total_tokens=64)
    model = TimedEngine(settings, shapes.TINY)
    launch, counter = model.runner.launch, FlopCounterMode(display=False)

    def counted(plan):
        with counter:
            return launch(plan)

    monkeypatch.setattr(model.runner, "launch", counted)
    (step,) = model.run(requests=1, prompt=20, output=1)
    assert (step.spans, step.rows, step.context_tokens) == (1, 20, 20)
    causal_attention = 2 * 4 * sum(2 * 2 * 16 * seen for seen in range(1, 21))
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert prefill_flops(model.config, 20) == products + causal_attention
    assert model.step_bytes == 2 * (2 * (4 * 32 * 64 + 3 * 32 * 64) + 256 * 32)
