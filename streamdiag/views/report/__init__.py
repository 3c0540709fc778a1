"""A self-contained HTML report on finished draws, and its plots as matplotlib figures."""

from streamdiag.views.extras import need_plot_extra

need_plot_extra()

from streamdiag.views.report.page import write_report  # noqa: E402
from streamdiag.views.report.titled import figures  # noqa: E402

__all__ = ["figures", "write_report"]
