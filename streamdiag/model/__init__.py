"""Plain data: rules, specs, verdicts, events, draws, names and errors."""
