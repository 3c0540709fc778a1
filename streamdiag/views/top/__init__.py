"""The live terminal monitor."""

from streamdiag.views.top.app import Top

__all__ = ["Top"]
