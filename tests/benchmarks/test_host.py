import re
import subprocess
import sys


def test_each_batch_gets_a_figure_and_the_usual_one_its_target(pytestconfig):
    command = "-m benchmarks.host --batch 3 --batch 256 --tokens 1"
    printed = subprocess.check_output(
        [sys.executable, *command.split()], cwd=pytestconfig.rootpath, text=True, timeout=120
    )
    rows = re.findall(r"batch (\d+) +([\d.]+) ms +(<= 3 ms)?", printed)
    assert [(batch, target) for batch, _, target in rows] == [("3", ""), ("256", "<= 3 ms")]
    assert all(float(milliseconds) > 0 for _, milliseconds, _ in rows)
