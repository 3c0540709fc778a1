"""Exact diagnostics of finished draws, with a judgement."""

from streamdiag.summarising.inputs import summary
from streamdiag.summarising.result import Summary

__all__ = ["Summary", "summary"]
