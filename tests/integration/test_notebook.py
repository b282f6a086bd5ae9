"""In a real kernel."""

import re
from pathlib import Path

import nbformat
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.ipynb"


def test_the_example_runs_and_shows_tables_and_plots(tmp_path):
    notebook = nbformat.read(EXAMPLE, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    assert [data["text/html"].count("<tr>") for data in shown if "text/html" in data] == [13, 13]
    assert sum("image/png" in data for data in shown) == 3
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert float(re.search(r"accuracy: ([\d.]+)%", outputs[-1].text)[1]) > 90


def test_an_interrupted_cell_resumes_when_it_is_run_again(tmp_path):
    cells = [
        cell.source
        for cell in nbformat.read(EXAMPLE, as_version=4).cells
        if cell.cell_type == "code"
    ]
    manager, kernel = start_new_kernel(cwd=tmp_path)
    interrupted, printed = [], []

    def interrupt_after_some_epochs(message):
        text = message["content"].get("data", {}).get("text/plain", "")
        if re.search(r"; [1-6]\d% in", text) and not interrupted:
            interrupted.append(text)
            manager.interrupt_kernel()

    def run(source, hook=lambda message: printed.append(message["content"].get("text", ""))):
        return kernel.execute_interactive(source, output_hook=hook, timeout=300)["content"]

    try:
        for source in cells[:2]:
            assert run(source)["status"] == "ok"
        assert run(cells[2], interrupt_after_some_epochs)["ename"] == "KeyboardInterrupt"
        assert [run(source)["status"] for source in cells[1:3]] == ["ok", "ok"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "Resuming search" in "".join(printed)
    assert len(list(tmp_path.glob("experiments/runs/asha-*"))) == 1
