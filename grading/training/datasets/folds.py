"""Stratified cross-validation folds that keep each patient's slides together."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

INNER_FOLDS = 4  # within a fold's training slides


def split_by_fold[Item](items: Sequence[Item], folds: Sequence[int]) -> list[tuple[list[Item], list[Item]]]:
    """Return the (training, held-out) `items` of each fold. `folds` is a result of `assign_folds`."""
    masks = (np.equal(folds, fold) for fold in range(max(folds) + 1))
    return [
        (list(compress(items, ~is_held_out)), list(compress(items, is_held_out))) for is_held_out in masks
    ]


def assign_folds(groups: Sequence[str], is_positive: Sequence[bool], max_folds: int, seed: int) -> list[int]:
    """Return the fold index of each item. A group stays in one fold, and no fold is empty.

    Groups are stratified by whether they contain a positive item, so with two such groups every training set
    has one. The same holds for the other groups. The result does not depend on the order of the items.
    """
    names, group_indices = np.unique(groups, return_inverse=True)
    fold_count, group_folds = min(max_folds, len(names)), np.zeros(len(names), int)
    if fold_count > 1:
        # Equal row counts weight all groups equally; scikit-learn requires `fold_count` rows of each class.
        rows = np.arange(len(names)).repeat(fold_count)
        labels = np.bincount(group_indices, is_positive)[rows] > 0
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
        for fold, (_, held_out) in enumerate(splitter.split(rows, labels, rows)):
            group_folds[rows[held_out]] = fold
    # The splitter may leave a fold empty, so renumber the folds consecutively.
    return [int(fold) for fold in np.unique(group_folds, return_inverse=True)[1][group_indices]]
