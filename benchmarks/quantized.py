"""Measures the size, the decode speed and the accuracy of each quantized KV format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from random import Random

import click
import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from baton.cache.quantization import KVCodec
from baton.kernels.interface import BatchLimits, ForwardBatch
from baton.kernels.reference.kv_quantization import quantize_kv
from baton.kernels.select import select_device
from baton.models.config import read_json
from baton.models.layers.attention import SelfAttention
from baton.models.layers.decoder import DecoderModel
from baton.models.loading.tensors import RandomTensorSource, SafetensorsSource, TensorSource
from baton_common import logs
from baton_common.checkpoint import locate_checkpoint
from baton_common.settings import WorkerSettings
from benchmarks import device_timing, shapes
from benchmarks.figures import Figure, benchmark_command, rehearse_option
from benchmarks.model_loading import config_of, load_bf16
from benchmarks.ranks import REHEARSAL_SETTINGS, shuffled, worker_settings

FORMATS = "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "turboquant"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHAPES: dict[str, shapes.Shape] = {
    "smol-135m": shapes.SMOL_135M,
    # This has a quarter of the layers and of the vocabulary, so that each part takes the same share
    # of a step as in the whole model.
    "llama-8b": shapes.LLAMA_8B | {"num_hidden_layers": 8, "vocab_size": 32_064},
    # This has DeepSeek-V2-Lite's attention, and an MLP as large as the experts that a token uses.
    "latent": {
        "model_type": "deepseek_v3",
        "vocab_size": 16_384,
        "hidden_size": 2048,
        "intermediate_size": 11_264,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_position_embeddings": 16_384,
    },
    "tiny": shapes.TINY,
}
_PAGE, _CHUNK = 16, 256
_THINGS = "apple bridge castle dragon engine forest garden harbor island jacket kitten ladder"


class KVModel:
    """A bfloat16 model with a KV pool of one format, for several contexts on shuffled pages."""

    def __init__(
        self,
        settings: WorkerSettings,
        written: shapes.Shape,
        tensors: TensorSource,
        kv: str,
        limits: BatchLimits,
        contexts: int,
        *,
        plain: bool = False,
        quantization: str = "",
    ) -> None:
        config = config_of(written, kv).model_copy(update={"online_quantization": quantization})
        self.backend, self.model = load_bf16(settings, config, tensors, limits.context_length)
        (self.group,) = self.model.kv_groups("bfloat16", _PAGE)
        if plain:
            self._disable_balance_and_rotation()
        pages = contexts * self.group.pages_for(limits.context_length)
        self.pool = self.backend.create_pool(self.group, pages)
        self.table = shuffled(pages, seed=0).reshape(contexts, -1)
        self._limits = limits

    def compile(self) -> None:
        forward = partial(self.model.forward, pools=[self.pool])
        self._run = self.backend.compile(forward, self._limits)

    def _disable_balance_and_rotation(self) -> None:
        """Turns off the rescaling of keys, and every rotation other than TurboQuant's own."""
        assert isinstance(self.model, DecoderModel)
        if (codec := self.group.kv_codec) and codec.name != "turboquant":
            self.group = self.group.quantized(replace(codec, rotation_size=0))
        for mixer, _ in self.model.layers:
            if isinstance(mixer, SelfAttention) and mixer.attention.kv_scales:
                mixer.attention.kv_scales.keys.fill_(1)

    def extend(self, tokens: Sequence[int], end: int) -> Tensor:
        """Computes `tokens` as the last tokens of each context, and returns all their logits."""
        spans, rows = len(self.table), len(self.table) * len(tokens)
        batch = ForwardBatch(
            input_ids=torch.tensor(
                [*tokens] * spans, dtype=torch.int32, device=self.backend.device
            ),
            query_start_loc=np.arange(0, rows + 1, len(tokens), dtype=np.int32),
            seq_lens=np.full(spans, end, np.int32),
            block_tables=[self.table],
            logits_indices=np.arange(rows, dtype=np.int32),
        )
        return self._run(batch)


def sizes() -> Iterator[Figure]:
    for name in FORMATS:
        for features in (64, 128):
            least = {"fp4_e2m1": 3.55, "turboquant": 3.87 if features == 128 else 3.76}
            plain = shapes.kv_of(shapes.LLAMA_8B | {"head_dim": features})
            quantized = plain.quantized(KVCodec.for_head(name, features))
            ratio, detail = plain.row_bytes / quantized.row_bytes, f"{quantized.width} bytes a head"
            title = f"{name} shrinks heads of {features}"
            yield Figure(title, ratio, "x", detail, least.get(name, 1.9))


def speed(
    settings: WorkerSettings, shape: str, requests: int, context: int, turns: int
) -> Iterator[Figure]:
    """Alternates each format's steps with bfloat16's, and compares their 10th percentiles."""
    limits = BatchLimits(requests, requests, context)

    def filled(kv: str) -> KVModel:
        model = KVModel(settings, SHAPES[shape], RandomTensorSource(), kv, limits, requests)
        group = model.group
        rows = torch.randn(len(group.parts), context, group.num_features)
        rows = quantize_kv(rows, group.kv_codec) if group.kv_codec else rows.bfloat16()
        rows = rows.to(model.backend.device).repeat(group.num_heads, group.num_layers, 1, 1, 1)
        for pages in model.table:
            model.pool.scatter(pages, range(context), rows)
        model.compile()
        return model

    plain = filled("auto")
    for name in FORMATS:
        models = plain, filled(name)
        steps = [partial(model.extend, [1], context) for model in models]
        times = [
            [device_timing.timed_on_device(plain.backend.device, s)[1]() for s in steps]
            for _ in range(turns)
        ]
        theirs, ours = np.percentile(times[1:], 10, axis=0)
        where = models[1].backend.description
        detail = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms; {shape} on {where}"
        yield Figure(f"{name} decode, of bfloat16's speed", 100 * theirs / ours, "%", detail, 93)


def document(tokenizer: Tokenizer, length: int, seed: int) -> tuple[list[int], dict[str, int]]:
    """Returns prose from Python's manual with secret codes spread over it, and those codes."""
    random, things = Random(seed), _THINGS.split()
    codes = {thing: random.randrange(10_000, 100_000) for thing in random.sample(things, 12)}
    prose = " ".join(topics[topic] for topic in ("objects", "execmodel", "types"))
    sentences = iter(re.split(r"(?<=\.) ", " ".join(prose.split()))[seed * 50 % 400 :])
    text = "<|im_start|>user\n"
    for index, (thing, code) in enumerate(codes.items(), start=1):
        while len(tokenizer.encode(text)) < length * index // len(codes) - 40:
            text += f"{next(sentences)} "
        text += f"The secret code of the {thing} is {code}. "
    return tokenizer.encode(text).ids, codes


def quality(
    settings: WorkerSettings, formats: Sequence[str], documents: int, length: int, plain: bool
) -> Iterator[Figure]:
    """Measures each format teacher-forced. A code counts if each of its tokens is the likeliest."""
    folder = locate_checkpoint(MODEL, weights=True)
    written, limits = read_json(folder / "config.json"), BatchLimits(_CHUNK, _CHUNK, length + 512)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [document(tokenizer, length, seed) for seed in range(documents)]
    exact: list[Tensor] = []
    for name in ("auto", *formats):
        model = KVModel(settings, written, SafetensorsSource(folder), name, limits, 1, plain=plain)
        model.compile()
        chunks, answers, divergences, agreements = 0, [], [], []
        for tokens, codes in texts:
            for start in range(0, len(tokens), _CHUNK):
                chunk = tokens[start : start + _CHUNK]
                found = model.extend(chunk, start + len(chunk)).log_softmax(-1)
                if name == "auto":
                    exact.append(found)
                divergences.append((exact[chunks].exp() * (exact[chunks] - found)).sum(-1))
                agreements.append(exact[chunks].argmax(-1) == found.argmax(-1))
                chunks += 1
            answers += [_recalls(model, tokenizer, len(tokens), *each) for each in codes.items()]
        if name != "auto":
            nats, same = torch.cat(divergences), float(torch.cat(agreements).float().mean())
            detail = f"over {len(nats)} tokens; the same top token for {same:.1%}"
            yield Figure(f"{name} KL from bfloat16", 1e3 * float(nats.mean()), " mnat", detail)
        share, detail = 100 * sum(answers) / len(answers), f"{sum(answers)} of {len(answers)}"
        yield Figure(f"{name} codes retrieved", share, "%", detail)


def question(thing: str) -> str:
    """Returns the question for a code, followed by the response's words up to the code."""
    return (
        f"\nWhat is the secret code of the {thing}?<|im_end|>\n"
        f"<|im_start|>assistant\nThe secret code of the {thing} is "
    )


def _recalls(model: KVModel, tokenizer: Tokenizer, start: int, thing: str, code: int) -> bool:
    answer = tokenizer.encode(str(code)).ids
    tokens = tokenizer.encode(question(thing)).ids + answer[:-1]
    return model.extend(tokens, start + len(tokens))[-len(answer) :].argmax(-1).tolist() == answer


@benchmark_command
@click.argument("sections", nargs=-1, type=click.Choice(["sizes", "speed", "quality"]))
@click.option("--shape", type=click.Choice(list(SHAPES)), help="The default suits the device.")
@click.option("--turns", default=30, help="The steps of each format that `speed` times.")
@click.option("--threads", type=int, help="On a CPU. By default, one for each core.")
@click.option("--format", "formats", type=click.Choice(FORMATS), multiple=True, help="For quality.")
@click.option("--documents", default=3, help="Each has 12 codes to retrieve.")
@click.option("--length", default=1024, help="The tokens in a document.")
@click.option("--plain", is_flag=True, help="For quality: neither balance keys nor add rotations.")
@rehearse_option
def main(
    sections: list[str],
    shape: str | None,
    turns: int,
    threads: int | None,
    formats: Sequence[str],
    documents: int,
    length: int,
    plain: bool,
    rehearse: bool,
) -> Iterator[Figure]:
    """Runs the sections on a GPU if there is one. `quality` downloads SmolLM2-360M."""
    logs.configure("benchmark", "warning")
    settings = worker_settings(**REHEARSAL_SETTINGS if rehearse else {"cpu_threads": threads})
    shape = shape or ("llama-8b" if select_device(settings).type == "cuda" else "smol-135m")
    load = ("tiny", 1, 16, 2) if rehearse else (shape, 16, 4096, turns)
    figures = {
        "sizes": sizes(),
        "speed": speed(settings, *load),
        "quality": quality(settings, formats or FORMATS, documents, length, plain),
    }
    for section in sections or figures:
        yield from figures[section]


if __name__ == "__main__":
    main()
