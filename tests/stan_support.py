"""Real CmdStan programs for tests. The CMDSTAN variable names the installation."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from platformdirs import user_cache_path
from support import ROOT, missing, need_module

# Every compile takes most of a minute, so tests should share this program where they can.
NORMAL = """
data { int<lower=1> N; }
parameters { real mu; real<lower=0> sigma; vector[N] x; }
model { mu ~ normal(1, 2); sigma ~ lognormal(0, 0.5); x ~ std_normal(); }
generated quantities { matrix[2, 3] grid = [[mu, mu + 1, mu + 2], [sigma, sigma + 1, sigma + 2]]; }
"""
EIGHT_SCHOOLS = (ROOT / "clients/python/eight_schools.stan").read_text()


def cmdstan():
    folder = os.environ.get("CMDSTAN")
    return Path(folder) if folder and Path(folder, "makefile").exists() else missing("CmdStan")


def compiled(source=NORMAL, interface=None):
    """The executable of a Stan program, built once. Its source is beside it, as `model.stan`.

    With `interface`, a C++ file that includes `model.hpp`, it is a shared library instead.
    """
    home, extra = cmdstan(), interface.read_text() if interface else ""
    key = hashlib.sha256(f"{home}\n{source}{extra}".encode()).hexdigest()[:16]
    folder = user_cache_path("streamdiag-tests") / key
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            (folder / "model.stan").write_text(source)
            command = ["make", *_conda_compiler(home), str(folder / "model")]
            if interface:
                flags = f"-shared -fPIC -I {folder}"
                link = f"$(LINK.cpp) {flags} {interface} $(LDLIBS) -o {folder}/model"
                rule = f"library: {folder}/model.hpp; {link}"
                command[-1:] = ["O=1", "STAN_THREADS=true", "--eval", rule, "library"]
            done = subprocess.run(command, cwd=home, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            (folder / "built").touch()
    return folder / "model"


def stan_model(source=NORMAL):
    return need_module("cmdstanpy").CmdStanModel(exe_file=compiled(source))


def _conda_compiler(home):
    """conda's CmdStan needs the compiler beside it, which is not on PATH until activation."""
    return [f"CXX={path}" for path in home.parent.glob("*-conda-*-c++")][:1]
