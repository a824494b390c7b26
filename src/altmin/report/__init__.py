"""Plots of a result, as a Matplotlib figure or as one self-contained HTML page.

A problem adds its own panels by registering its result type with `evidence`, in a module that is
imported here.
"""

from altmin.report import completion as completion
from altmin.report import graphs as graphs
from altmin.report import images as images
from altmin.report import ptychography as ptychography
from altmin.report import rankings as rankings
from altmin.report import signals as signals
from altmin.report import sparse as sparse
from altmin.report import video as video
from altmin.report.page import write_report
from altmin.report.panels import Panel, evidence, plot

__all__ = ["Panel", "evidence", "plot", "write_report"]
