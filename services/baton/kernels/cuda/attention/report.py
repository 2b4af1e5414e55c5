"""Says what runs a model's attention, and enforces `--attention-backend flashinfer`."""

import logging
from collections.abc import Mapping

import torch

from baton.kernels.cuda.attention import flashinfer_backend
from baton.kernels.cuda.attention.fallback import TRITON_WON
from baton.kernels.cuda.trials.context import TrialContext
from baton.kernels.cuda.trials.results import Result
from baton_common.errors import StartupError

logger = logging.getLogger(__name__)

TRITON_ASKED = "--attention-backend triton was asked for"
FLASHINFER_ASKED = "--attention-backend flashinfer was asked for"


def expected_attention(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """Describes attention before any model is known, or refuses a library that cannot run here."""
    if requested == "triton":
        return f"Triton attention: {TRITON_ASKED}"
    if not (reason := flashinfer_backend.why_unavailable(device, dtype)):
        return f"FlashInfer {flashinfer_backend.version()} attention"
    if requested == "flashinfer":
        raise StartupError(f"{FLASHINFER_ASKED}, but {reason}")
    return f"Triton attention: {reason}"


class AttentionReport:
    """Collects the kernels that run one model's attention, and the reasons for using Triton."""

    def __init__(self, context: TrialContext) -> None:
        self._context = context
        self._where = "in the draft model, " if context.trace.is_draft_model else ""
        # These are ordered sets. The first has pairs of a library's kernel and its purpose.
        self._uses: dict[tuple[str, str], None] = {}
        self._why_triton: dict[str, None] = {}

    def add(self, kernel: str, purpose: str, results: Mapping[str, Result]) -> None:
        """Records that `kernel` serves `purpose`, after a trial with these `results`."""
        if kernel == "triton":
            self.add_triton(why_no_library(results))
        else:
            self._uses[kernel, purpose] = None

    def add_triton(self, reason: str | None) -> None:
        """Records why Triton runs some attention. Without a `reason`, it has won by its speed."""
        if self._context.attention_backend == "triton":
            reason = TRITON_ASKED
        elif reason and reason not in self._why_triton:
            logger.warning("using Triton attention, a slower path: %s%s", self._where, reason)
        self._why_triton[reason or TRITON_WON] = None

    def refusal(self, reason: str) -> StartupError:
        """Returns the error for a worker that must use FlashInfer, and cannot for this `reason`."""
        return StartupError(f"{FLASHINFER_ASKED}, but {self._where}{reason}")

    def finish(self) -> str:
        """Returns the description, after all of the model's trials. It may refuse the model."""
        context, trace = self._context, self._context.trace
        for record in context.selector.records if trace.calls["latent_attention"] else ():
            winner, operation = record.winner or "", record.operation
            if operation == "MLA for prompts" and winner != "absorbed":
                self._uses[winner, "unabsorbed MLA"] = None
            elif operation.startswith("latent attention") and winner != "triton":
                self._uses[winner, "sparse layers"] = None
            elif operation.startswith("latent attention"):
                reason = why_no_library(record.results)
                self.add_triton(
                    reason and f"the libraries have no kernel for sparse layers: {reason}"
                )
        if trace.hisparse_attention:
            self.add_triton("only Triton can read the pages that HiSparse selects")
        if not (self._uses or self._why_triton):
            kind = "sparse or compressed" if trace.calls["latent_attention"] else "recurrent"
            self.add_triton(f"FlashInfer's paged attention has no kernel for {kind} layers")

        reasons = "; ".join(self._why_triton)
        has_flashinfer = any(kernel.startswith("flashinfer") for kernel, _ in self._uses)
        if context.attention_backend == "flashinfer" and not has_flashinfer:
            raise self.refusal(reasons or "none of its kernels has won a trial")
        if not self._uses:
            return f"Triton attention: {reasons}"
        library = f"FlashInfer {flashinfer_backend.version()}" if has_flashinfer else "FlashMLA"
        uses = (f"{kernel.removeprefix('flashinfer.')} for {what}" for kernel, what in self._uses)
        found = f"{library} attention: {', '.join(uses)}"
        return f"{found}, and in part Triton: {reasons}" if reasons else found


def why_no_library(results: Mapping[str, Result]) -> str | None:
    """Returns why no library's kernel passed a trial, or None if one did."""
    results = {name: each for name, each in results.items() if name != "triton"}
    if not results or any(each.outcome == "passed" for each in results.values()):
        return None
    # FA2 is meant for every GPU and shape that FlashInfer's other paged kernels are meant for.
    if (fa2 := results.get("flashinfer.fa2")) and fa2.outcome in ("unsupported", "missing"):
        return fa2.reason
    meant = {name: each for name, each in results.items() if each.outcome != "unsupported"}
    listed = (meant or results).items()
    return "; ".join(f"{name} {each.outcome} ({each.reason})" for name, each in listed)
