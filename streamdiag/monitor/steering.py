"""What a request to change a live run's rule leads to: a new spec, or a refusal."""

from typing import NamedTuple

from streamdiag.model.errors import InputError
from streamdiag.model.events import RuleChanged
from streamdiag.model.record import validated
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import plural
from streamdiag.store.folder import RunFolder
from streamdiag.wire.messages import SetRule


class Ceiling(NamedTuple):
    """A length that the run cannot pass, whatever its rule."""

    draws: int
    cause: str


class Change(NamedTuple):
    spec: RunSpec  # the same object as before, if the rule is the same
    message: str
    warnings: list[str]


class ChangeJob(NamedTuple):
    """The run as it was when the request came. Nothing is judged until the job returns."""

    spec: RunSpec
    folder: RunFolder
    request: SetRule
    counts: list[int]
    limit: int | None

    def apply(self) -> Change:
        """Check the new rule and put it on the disk, or raise `InputError`."""
        old, request = self.spec, self.request
        base = Rule() if request.replace else old.rule
        rule, warnings = self._fitted_to_ceiling(base.edited(request.settings, request.clear))
        if old.continued_from:
            rule = rule.changed(count_warmup=False)
        if not (differences := rule.differences_from(old.rule)):
            return Change(old, "The rule already has these settings.", warnings)
        common = min(each for each in (*self.counts, self.limit) if each is not None)
        draws = max(common, old.judged_from)
        event = RuleChanged(
            revision=len(old.changes) + 1,
            draws=draws,
            settings=rule.stated(),
            earlier_limit=self.limit,
            message=f"The rule changed at {plural(draws, 'draw')}: {'; '.join(differences)}.",
        )
        checked = validated(RunSpec, **dict(old) | {"rule": rule, "interface": request.interface})
        spec = checked.model_copy(
            update={
                "interface": old.interface,
                "judged_from": draws,
                "changes": (*old.changes, event),
                "change_key": request.key,
            }
        )
        self.folder.replace_spec(spec)
        return Change(spec, event.message, warnings + checked.warnings())

    def _ceiling(self) -> Ceiling | None:
        ceilings = []
        if most := self.spec.most_draws:
            ceilings.append(
                Ceiling(most, f"This run's sampler can make only {most:,} draws a chain")
            )
        if self.limit is not None and (longest := max(self.counts)) >= self.limit:
            chain = self.counts.index(self.limit if self.limit in self.counts else longest)
            cause = f"Chain {chain} has already stopped at {plural(self.limit, 'draw')}"
            ceilings.append(Ceiling(self.limit, cause))
        return min(ceilings, default=None)

    def _fitted_to_ceiling(self, rule: Rule) -> tuple[Rule, list[str]]:
        """A rule with no `max_draws` asks for as many as there can be, so it is not refused."""
        if not (ceiling := self._ceiling()):
            return rule, []
        remedy = "For more, let the run end, and go on from it with continue_from."
        before, after = self.spec.rule.max_draws, rule.max_draws
        if after and after > ceiling.draws and (before is None or after > before):
            raise InputError(f"{ceiling.cause}, so max_draws cannot be {after:,}. {remedy}")
        if before and not after:
            warning = f"{ceiling.cause}, so that is the rule's max_draws. {remedy}"
            return rule.changed(max_draws=max(1, ceiling.draws)), [warning]
        if ceiling.draws == self.spec.most_draws or (after and after < ceiling.draws):
            return rule, []  # the user knows of the ceiling, or the run ends before it
        return rule, [f"{ceiling.cause}, so the run ends there. {remedy}"]
