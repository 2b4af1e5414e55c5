"""`baton chat`, a chat in the terminal that shows where and how fast each response ran."""

import asyncio
import importlib
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import click

from baton_common.errors import StartupError
from baton_loadtest.client import connect

_HELP = "/clear starts a new conversation, Ctrl-C stops a response, and /exit or Ctrl-D quits."
# Control characters are removed from the model's output, since the terminal would act on them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class Conversation:
    """An interactive chat with one server."""

    url: str
    api_key: str | None
    system: str | None
    temperature: float | None
    max_tokens: int
    _messages: list[dict[str, str]] = field(default_factory=list)

    def run(self) -> bool:
        """Responds to each line until the input ends. Returns False if the last request failed."""
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        _print_note(f"{asyncio.run(self._model())} at {self.url}\n{_HELP}")
        succeeded = True
        while (line := _next_line()) != "/exit":
            if line == "/clear":
                self._messages.clear()
            elif line:
                succeeded = self._ask(line)
        return succeeded

    def _ask(self, line: str) -> bool:
        """Sends one user message. If it fails or is interrupted, the history stays unchanged."""
        question = {"role": "user", "content": line}
        try:
            response = asyncio.run(self._stream_response([*self._messages, question]))
        except KeyboardInterrupt:
            _print_note("\n[stopped]")
        except StartupError as error:
            click.echo(f"Error: {_printable(str(error))}", err=True)
            return False
        else:
            self._messages += question, {"role": "assistant", "content": response}
        return True

    async def _model(self) -> str:
        async with connect(self.url, self.api_key) as client:
            return await client.first_model()

    async def _stream_response(self, messages: list[dict[str, str]]) -> str:
        """Prints the response as it arrives. It uses `/generate`, which reports the workers."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        async with connect(self.url, self.api_key) as client:
            start, first, text, meta = perf_counter(), None, "", None
            (prompt,) = [r async for r in client.post("tokenize", {"messages": system + messages})]
            max_tokens = min(self.max_tokens, max(1, prompt["max_model_len"] - prompt["count"]))
            params = {"temperature": self.temperature, "max_new_tokens": max_tokens}
            body = {"input_ids": prompt["tokens"], "sampling_params": params, "stream": True}
            async for chunk in client.post("generate", body):
                first = first or perf_counter()
                click.echo(_printable(chunk["text"][len(text) :]), nl=False)
                text, meta = chunk["text"], chunk["meta_info"]
        if not (first and meta and meta["finish_reason"]):
            raise StartupError("the response was cut off")
        _print_note(f"\n[{_summary(meta, first - start, perf_counter() - first)}]")
        return text


def _summary(meta: dict[str, Any], ttft: float, decode_seconds: float) -> str:
    workers = dict.fromkeys(filter(None, (meta["prefill_worker"], meta["decode_worker"])))
    parts = [
        f"TTFT {1000 * ttft:.0f} ms",
        f"{meta['completion_tokens']} tokens in {ttft + decode_seconds:.1f} s",
        f"{meta['cached_tokens']} of {meta['prompt_tokens']} prompt tokens cached",
        " -> ".join(workers),
    ]
    if meta.get("spec_num_correct_drafts"):
        parts.append(f"{meta['spec_accept_length']:.1f} tokens a step")
    is_cut = meta["finish_reason"]["type"] == "length"
    return ", ".join(parts + ["cut off at the limit"] * is_cut)


def _next_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _print_note(text: str) -> None:
    click.secho(_printable(text), dim=True)


def _printable(text: str) -> str:
    return _CONTROLS.sub("", text)
