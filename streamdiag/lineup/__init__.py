"""Visual inference: can a judge find the real trace among well-mixed ones?"""

from streamdiag.lineup.evaluations import read_evaluations
from streamdiag.lineup.nulls import Lineup, make
from streamdiag.lineup.scoring import Abilities, Score, fit_abilities, p_value, power, score

__all__ = [
    "Abilities",
    "Lineup",
    "Score",
    "fit_abilities",
    "make",
    "p_value",
    "power",
    "read_evaluations",
    "score",
]
