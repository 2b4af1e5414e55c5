from xml.etree import ElementTree

from click.testing import CliRunner

from baton.cli import bench
from benchmarks import plot
from tests.support.peers import serving


async def draw(folder, workloads):
    report, image = folder / "report.json", folder / "peers.svg"
    async with serving() as a, serving() as b:
        endpoints = [f"ours={a.url}", f"theirs={b.url}"]
        assert await bench.run(
            "", None, None, workloads, 2, False, endpoints=endpoints, output_file=report
        )
    return CliRunner().invoke(plot.main, [str(report), str(image)]), image


async def test_the_plot_names_every_endpoint_and_workload(tmp_path):
    result, image = await draw(tmp_path, ["single", "mixed"])
    assert result.exit_code == 0, result.output
    assert {"ours", "theirs", "single", "mixed"} <= set(
        ElementTree.parse(image).getroot().itertext()
    )


async def test_a_report_without_the_gaps_is_refused(tmp_path):
    result, image = await draw(tmp_path, ["single"])
    assert "has no `mixed` workload" in result.output
    assert result.exit_code == 1
    assert not image.exists()
