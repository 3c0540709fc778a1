"""The example notebook, run in a real kernel."""

import base64

from support import ROOT, need_module

NOTEBOOK = ROOT / "clients/python/first_run.ipynb"


def test_the_notebook_shows_a_run_its_status_its_verdict_a_summary_and_plots(tmp_path, monkeypatch):
    nbclient, nbformat = need_module("nbclient"), need_module("nbformat")
    need_module("ipykernel"), need_module("matplotlib")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Commit it without outputs."

    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    nbformat.write(notebook, tmp_path / NOTEBOOK.name)  # to look at
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.output_type for output in outputs] == ["execute_result"] * 5, outputs
    run, status, verdict, summary, plots = (output.data for output in outputs)
    for shown, word in (
        (run, "line"),
        (status, "4 chains"),
        (verdict, "converged"),
        (summary, "slope"),
    ):
        assert word in shown["text/plain"]
        assert word in shown["text/html"]
    assert base64.b64decode(plots["image/png"]).startswith(b"\x89PNG")
