"""`helm test`: sends one request, and fails unless its KV went from prefill to decode."""

import json
import os
import secrets
import sys
import urllib.error
import urllib.request


def call(path, body=None):
    url, headers = os.environ["BATON_URL"] + path, {"Content-Type": "application/json"}
    if keys := os.environ.get("BATON_API_KEY", "").strip().splitlines():
        headers["Authorization"] = f"Bearer {keys[0]}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=240) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answers {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"No router answers at {url}. Are the workers still loading? {error}")


prompt = [100 + secrets.randbelow(100) for _ in range(256)]  # new, so that no cache has it
sampling = {"max_new_tokens": 8, "ignore_eos": True}
body = {"input_ids": prompt, "sampling_params": sampling, "force_handoff": True}
meta = call("/generate", body)["meta_info"]
prefill, decode, transfer = meta["prefill_worker"], meta["decode_worker"], meta.get("kv_transfer")
if prefill != decode and transfer and transfer["tokens"]:
    print(f"{prefill} handed {transfer['tokens']} tokens to {decode} by {transfer['lane']}")
elif prefill != decode:
    sys.exit(f"No KV went from {prefill} to {decode}, which computed it again: see its log")
else:
    sys.exit(f"{decode} answered alone: no worker of the other role that it can use is ready")
