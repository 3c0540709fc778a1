import streamdiag as sd
from streamdiag.model.status import ChainStatus, ParameterTable, RunStatus
from streamdiag.model.verdict import Blocker
from streamdiag.views.status import console, run_view


def test_a_long_list_hides_neither_a_silent_chain_nor_a_kind_of_blocker():
    chains = [ChainStatus(chain=n, phase="sampling", warmup=0, draws=9) for n in range(40)]
    chains.append(ChainStatus(chain=40, phase="silent", warmup=0, draws=9))
    blockers = [Blocker(condition="rhat", message=f"R-hat of p{n}.") for n in range(30)]
    blockers.append(Blocker(condition="ess", message="ESS of [b]q."))
    status = RunStatus(
        id="1", name="a", state="sampling", rule=sd.Rule(), chains=chains, blockers=blockers
    )
    screen = console()
    with screen.capture() as captured:
        screen.print(
            run_view(status, ParameterTable(total=0, burn_in=0, judged=0, window=2, rows=[]))
        )
    for part in ("40     silent", "and 25 more chains", "R-hat of p0.", "ESS of [b]q.", "25 more;"):
        assert part in captured.get()
