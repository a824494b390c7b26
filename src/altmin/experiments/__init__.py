"""Experiments on planted problems: phase transitions, convergence, and measurement planning."""

from altmin.experiments.instances import Instance
from altmin.experiments.planning import Plan, plan
from altmin.experiments.registry import PROBLEMS, Problem
from altmin.experiments.sweeps import Convergence, Transition, convergence, phase_transition
from altmin.experiments.tables import Table

__all__ = [
    "PROBLEMS",
    "Convergence",
    "Instance",
    "Plan",
    "Problem",
    "Table",
    "Transition",
    "convergence",
    "phase_transition",
    "plan",
]
