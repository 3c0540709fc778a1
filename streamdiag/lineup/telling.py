"""A lineup's score and judges' abilities, in words."""

from collections.abc import Iterator

from streamdiag.lineup.ability import Abilities
from streamdiag.lineup.scoring import Score, power
from streamdiag.model.text import plural, printable


def score_lines(score: Score, answer: int, alpha: float) -> Iterator[str]:
    judges = plural(score.judges, "judge")
    yield f"The real panel is {answer} of {score.panels}; {score.correct} of {judges} picked it."
    bound = "=" if score.correct else ">="
    yield f"p-value {bound} {score.p_value:.4g}"
    yield f"Smallest level reachable: {score.smallest_level:.4g}"
    yield f"Estimated power at level {alpha:g}: {score.power:.3f}"
    if score.needed is None:
        yield f"No result from {judges} can reach level {alpha:g}. Ask more judges."
    elif score.correct >= score.needed:
        yield "The real trace stands out: evidence that the chains have not converged."
    else:
        yield "The real trace does not stand out. That is no proof of convergence."


def ability_lines(fit: Abilities, panels: int, alpha: float) -> Iterator[str]:
    together = power(fit.by_judge, panels, alpha)
    yield f"Log-odds of a correct pick: mean {fit.intercept:.4f}, sd between judges {fit.sd:.4f}"
    yield "ability  judge"
    for judge, ability in sorted(fit.by_judge.items(), key=lambda item: -item[1]):
        yield f"{ability:7.3f}  {printable(judge)}"
    yield f"Power of these judges together, with {panels} panels at level {alpha:g}: {together:.3f}"
