"""`baton doctor --gpu-memory-gb`, on folders that hold nothing but config.json."""

import re

import pytest
from click.testing import CliRunner

from baton.cli.main import baton
from benchmarks.shapes import LLAMA_8B
from tests.support.cluster import run_baton
from tests.support.published import DEEPSEEK_V32, QWEN_35, config_folder

TP4_DEP4 = "--prefill-tp 4 --decode-dp 4 --decode-ep 4"


def doctor(*flags, env=None):
    """Its exit status, and what it said."""
    arguments = " ".join(map(str, flags)).split()
    result = CliRunner().invoke(baton, ["doctor", *arguments], env={"COLUMNS": "999"} | (env or {}))
    return result.exit_code, result.output + (str(result.exception) if result.exit_code else "")


def rows(output, role):
    """Each rank's number, group, weight bytes and KV tokens."""
    section = output.partition(f"\n{role}, ")[2].partition("\n\n")[0].replace(",", "")
    found = re.findall(r"^ +(\d+) +(\d+) +(\d+) .* (\d+)$", section, re.MULTILINE)
    return [tuple(map(int, row)) for row in found]


def test_qwen_fits_tp4_and_dep4_of_h200s_on_a_machine_with_no_gpu(tmp_path):
    flags = "--model", config_folder(tmp_path, QWEN_35), *TP4_DEP4.split(), "--gpu-memory-gb", 141
    flags += "--speculative-algorithm", "NGRAM"  # The published size has no MTP layer.
    result = run_baton("doctor", *flags, env={"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "999"})
    assert result.returncode == 0
    prefill, decode = rows(result.stdout, "prefill"), rows(result.stdout, "decode")
    assert [row[:2] for row in prefill] == [(rank, 0) for rank in range(4)]
    assert [row[:2] for row in decode] == [(rank, rank) for rank in range(4)]
    assert sum(row[2] for row in prefill) == pytest.approx(397e9, rel=0.02)  # a byte for each
    assert all(397e9 / 4 < row[2] < 110e9 for row in decode)
    assert f"holds {4 * decode[0][3]:,} tokens in its 4 groups, at 30,720 bytes" in result.stdout
    assert "recurrent states of 186.3 MiB" in result.stdout
    assert "and the working memory. A worker measures that on its GPU" in result.stdout


def test_a_layout_that_does_not_fit_says_so_and_its_advice_works(tmp_path):
    folder = config_folder(tmp_path, DEEPSEEK_V32 | {"num_hidden_layers": 12})
    model = f"--model {folder} {TP4_DEP4} --gpu-memory-gb 44"
    status, output = doctor(model)
    assert status == 1
    assert "prefill, TP 4: fits" in output
    assert "decode, TP 1, DP 4, EP 4: DOES NOT FIT" in output
    advice = re.findall(
        r"Would hold ([\d,]+) tokens a group: (.*)", output.partition("\ndecode, ")[2]
    )
    assert "--decode-dp 8 --decode-ep 8" in dict(advice).values()
    for tokens, change in advice:
        words = (
            f"{model} {change}".replace("GPUs of", "--gpu-memory-gb").removesuffix(" GiB").split()
        )
        changed = dict(zip(words[::2], words[1::2], strict=True))
        status, output = doctor(*map(" ".join, changed.items()))
        assert (status, rows(output, "decode")[0][3]) == (0, int(tokens.replace(",", "")))


def test_a_pool_shorter_than_the_context_is_pointed_out(tmp_path):
    model = f"--model {config_folder(tmp_path, LLAMA_8B)} --unified 1 --working-memory-gb 1"
    status, output = doctor(model, "--gpu-memory-gb 23")
    assert status == 0
    assert "less than one context of 16,384" in output
    assert "tokens a group: --tp-size 2" in output
    assert "A worker measures" not in output


def test_it_reads_the_variables_and_the_file_of_serve(tmp_path):
    (tmp_path / "baton.yaml").write_text("max-total-tokens: 4096\nport: 8000\ndecode-tp: 2")
    variables = {"BATON_MODEL_PATH": str(config_folder(tmp_path, LLAMA_8B))}
    flags = f"--config {tmp_path / 'baton.yaml'} --gpu-memory-gb 80 --enable-metrics --decode 3"
    status, output = doctor(flags, env=variables)
    assert (status, [row[3] for row in rows(output, "decode")]) == (0, [4096, 4096])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--host-memory-gb 2", "--host-memory-gb needs --gpu-memory-gb"),
        ("--gpu-memory-gb nan", "--gpu-memory-gb 'nan'"),
        ("--gpu-memory-gb 0", "greater than 0"),
        ("--gpu-memory-gb 80 --device cpu", "sizes GPU workers"),
        ("--gpu-memory-gb 80 --decode-tp 3", "possible sizes: 1, 2, 4, 8"),
        ("--gpu-memory-gb 80 --decode-dp 4 --decode-ep 2", "EP size must be that number or 1"),
        ("--gpu-memory-gb 80 --decode-dp 2 --decode-ep 2", "needs experts"),
        ("--gpu-memory-gb 80 --max-total-tokens 9999999", "tokens fit"),
        ("--gpu-memory-gb 0.5", "DOES NOT FIT"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(tmp_path, flags, reason):
    status, output = doctor("--model", config_folder(tmp_path, LLAMA_8B), flags)
    assert status
    assert reason in output
