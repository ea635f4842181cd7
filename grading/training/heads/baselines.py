"""The baseline slide classifiers of Duran-Lopez et al., and a threshold on the malignant tissue ratio (MTR).

Each takes the examples and the mask of an inner validation split, which it may use to select a hyperparameter.
"""

from collections.abc import Callable, Mapping

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from grading.arrays import Booleans, Floats
from grading.scoring.wide_deep import compress_features
from grading.training.heads.wide_deep_fit import SlideExamples

Predictor = Callable[[Floats], Floats]  # maps features to scores in [0, 1]; 0.5 and above is positive


def _fit_scaler(examples: SlideExamples) -> Callable[[Floats], Floats]:
    """Return a function that compresses and standardises features, as for the networks."""
    scaler = StandardScaler().fit(compress_features(examples.features))
    return lambda features: scaler.transform(compress_features(features))


def _map_to_unit_interval(margins: Floats) -> Floats:
    return np.asarray(0.5 + np.arctan(margins) / np.pi, np.float32)


def _fit_svm(examples: SlideExamples, is_validation: Booleans) -> Predictor:
    scale = _fit_scaler(examples)

    def fit_model(training: SlideExamples, cost: float) -> SVC:
        return SVC(C=cost).fit(
            scale(training.features), training.is_positive, training.compute_balanced_weights()
        )

    def compute_accuracy(cost: float) -> float:
        validation = examples[is_validation]
        model = fit_model(examples[~is_validation], cost)
        return float(
            model.score(
                scale(validation.features), validation.is_positive, validation.compute_balanced_weights()
            )
        )

    model = fit_model(
        examples, max(2.0 ** np.arange(-6, 7), key=compute_accuracy) if is_validation.any() else 1.0
    )
    return lambda features: _map_to_unit_interval(model.decision_function(scale(features)))


def _fit_random_forest(examples: SlideExamples, _: Booleans) -> Predictor:
    model = RandomForestClassifier(100, random_state=0)
    model.fit(examples.features, examples.is_positive, examples.compute_balanced_weights())
    return lambda features: model.predict_proba(features)[:, 1]


def _fit_nearest_neighbours(examples: SlideExamples, _: Booleans) -> Predictor:
    scale = _fit_scaler(examples)
    model = KNeighborsClassifier(min(20, len(examples.features)))
    model.fit(scale(examples.features), examples.is_positive)
    return lambda features: model.predict_proba(scale(features))[:, 1]


def _fit_ratio_threshold(examples: SlideExamples, _: Booleans) -> Predictor:
    levels, ranks = np.unique(examples.features[:, 0], return_inverse=True)
    gains = np.bincount(
        ranks, examples.compute_balanced_weights() * np.where(examples.is_positive, -1, 1)
    ).cumsum()
    last_negative = int(gains.argmax())
    threshold = (levels[last_negative] + np.concatenate((levels, [2.0]))[last_negative + 1]) / 2
    return lambda features: _map_to_unit_interval(features[:, 0] - threshold)


BASELINES: Mapping[str, Callable[[SlideExamples, Booleans], Predictor]] = {
    "SVM": _fit_svm,
    "Random forest, 100 trees": _fit_random_forest,
    "20 nearest neighbours": _fit_nearest_neighbours,
    "Threshold on the ratio (MTR)": _fit_ratio_threshold,
}
