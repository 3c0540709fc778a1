"""PyMC: `pm.sample` chooses and sets up the sampler as ever, and only its inner loop is ours.

Its public callback would change the choice of sampler, lose chains and miss population methods.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from streamdiag.adapters.session import Session, refuse
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.errors import InputError, needing, whole_number
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict

with needing("pymc"):
    import pymc as pm
    from pymc.sampling import mcmc, parallel

    from streamdiag.adapters import pymc_steps

# An object, the name of one of its functions, and what to call instead with that function first.
Hook = tuple[Any, str, Callable[..., Any]]

_hooked = threading.RLock()


def sample(
    model: Any = None,
    *,
    chains: int = 4,
    rule: Rule | None = None,
    name: str = "pymc",
    monitor: MonitorArgument = None,
    progress: bool = True,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`pm.sample` until the rule passes. `draws`, if given, is the cap."""
    refuse(options, "trace", "The monitor stores the draws; or save the result with to_zarr.")
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not hasattr(model, "free_RVs"):
        raise InputError(f"model is {model!r:.80}. Give a PyMC model, or call this inside one.")
    chains = whole_number("chains", chains)
    progress = options.pop("progressbar", True) and progress and not options.get("quiet")
    # With fewer cores, some chains would not start until others end.
    options |= {"chains": chains, "cores": chains, "progressbar": False}
    with (
        Session(name, rule, monitor, progress, options.pop("draws", None)) as session,
        _hooked,
        contextlib.ExitStack() as stack,
    ):
        for hook in _hooks(session, options):
            stack.enter_context(_replaced(*hook))
        with model:
            return pm.sample(model=model, **options), session.verdict


def _hooks(session: Session, options: dict[str, Any]) -> Iterator[Hook]:
    for loop in ("_mp_sample", "_sample_many", "_sample_population"):
        yield mcmc, loop, partial(pymc_steps.sample_in, session)
    yield parallel.ProcessAdapter, "recv_draw", pymc_steps.receive_fairly
    asked = options.get("nuts_sampler")
    if asked in (None, "nutpie") and find_spec("nutpie"):
        import nutpie

        from streamdiag.adapters.nutpie import sample_in

        yield nutpie, "sample", lambda _, model, **settings: sample_in(session, model, **settings)
    if asked in ("numpyro", "blackjax"):
        with needing(asked):
            from pymc.sampling import jax as pymc_jax

            from streamdiag.adapters.pymc_jax import SAMPLERS

        loop_in = partial(SAMPLERS[asked], session, options.get("var_names"))
        yield pymc_jax, f"_sample_{asked}_nuts", lambda _, **settings: loop_in(**settings)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads go on calling the original."""
    stored, original, thread = vars(owner)[name], getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        setattr(owner, name, stored)
