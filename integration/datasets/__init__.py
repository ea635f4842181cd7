"""Reads labels from any repository, and trains and evaluates with them. Importing this does not require torch."""

from grading.training.export.model_card import About
from grading.training.options import TrainingOptions
from integration.datasets.evaluation import EvaluationResult, evaluate
from integration.datasets.rules import LabelRules
from integration.datasets.training import train

__all__ = ["About", "EvaluationResult", "LabelRules", "TrainingOptions", "evaluate", "train"]
