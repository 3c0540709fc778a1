import pytest

from streamdiag.analysis.sources import load


@pytest.fixture
def read(tmp_path):
    """Saves a file, or a dict of them by name, and loads those `given`, or else all.

    A file is text, bytes or a list of lines.
    """

    def read(files, *given, **options):
        files = files if isinstance(files, dict) else {"draws.csv": files}
        for name, content in files.items():
            text = "".join(f"{x}\n" for x in content) if isinstance(content, list) else content
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load([str(tmp_path / name) for name in given or files], **options)

    return read
