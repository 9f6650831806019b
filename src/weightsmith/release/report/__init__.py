"""One HTML file on the artifacts, which needs nothing else to be shown."""

from weightsmith.release.report.project_report import remove_report, write_report

__all__ = ["remove_report", "write_report"]
