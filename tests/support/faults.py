"""Makes real workers slow, stuck or broken on cue. A prompt's first two tokens are the cue."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# `words` makes no token below 3.
PACED, SLOW, HANGS = [1, 10], [1, 11], [1, 12]
RAISES_ON_RANK = [1, 20], [1, 21]
COSTLY, COSTLY_TOKEN_SECONDS = [1, 13], 0.002
STEP_SECONDS = {tuple(PACED): 0.015, tuple(SLOW): 0.4}


class Faults:
    """For the processes that are started with `env`.

    With `alike`, workers report no speeds. On shared cores one may measure several times another's
    step, and the router then rightly prefers the faster one to a short prefix's holder.
    """

    def __init__(self, folder, *, alike=False):
        self.hold_loading = folder / "hold-loading"  # weights load only while this file is absent
        self.hang_once = folder / "hang-once"  # the step that removes this file never ends
        self.costly_chunks = folder / "costly-chunks"  # lists the length of each `COSTLY` span
        self._folder, self._alike = folder, alike

    @property
    def env(self):
        arguments = str(self._folder), self._alike
        hook = f"from tests.support import faults\nfaults.install{arguments!r}\n"
        (self._folder / "sitecustomize.py").write_text(hook)
        paths = self._folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")
        return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def install(folder, alike=False):
    if not any(word == "worker" or word.startswith("baton.worker.") for word in sys.orig_argv):
        return
    from baton.engine.stats import LatencyEstimator
    from baton.engine.step_cost_fit import StepCostFit
    from baton.startup import load as loading

    if alike:
        LatencyEstimator.estimate = lambda _: (0.0, 0.0)
        StepCostFit.reported_cost = lambda _: None
    faults, load = Faults(Path(folder)), loading.load_model

    def load_with_faults(settings, seat):
        while faults.hold_loading.exists():
            time.sleep(0.05)
        loaded = load(settings, seat)
        update = loaded.runner._states.update

        def update_with_faults(plan):
            spans = update(plan)
            cues = [span.tokens[:2].tolist() for span in spans]
            if RAISES_ON_RANK[seat.rank % settings.tp_size > 0] in cues:
                raise ArithmeticError("a poisonous prompt")
            if HANGS in cues:
                with suppress(FileNotFoundError):
                    faults.hang_once.unlink()
                    threading.Event().wait()
            time.sleep(max((STEP_SECONDS.get(tuple(cue), 0) for cue in cues), default=0))
            for span, cue in zip(spans, cues, strict=True):
                if cue == COSTLY:
                    time.sleep(COSTLY_TOKEN_SECONDS * (span.end - span.start))
                    with faults.costly_chunks.open("a") as file:
                        print(span.end - span.start, file=file)
            return spans

        loaded.runner._states.update = update_with_faults
        return loaded

    loading.load_model = load_with_faults
