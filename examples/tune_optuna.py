"""Lets Optuna choose a support vector machine's kernel, and the parameters that only that kernel has."""

import tempfile

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skate import tune
from skate.tune.search.optuna import OptunaSearch


def evaluate(config, features, labels):
    model = make_pipeline(StandardScaler(), SVC(C=config["C"], **config["svm"]))
    return {"accuracy": cross_val_score(model, features, labels, cv=5).mean()}


features, labels = load_breast_cancer(return_X_y=True)
kernels = [
    {"kernel": "linear"},
    {"kernel": "rbf", "gamma": tune.loguniform(1e-4, 1)},
    {"kernel": "poly", "degree": tune.randint(2, 5), "coef0": tune.uniform(0, 2)},
]
with tempfile.TemporaryDirectory() as storage:
    results = tune.Tuner(
        tune.with_parameters(evaluate, features=features, labels=labels),
        param_space={"C": tune.loguniform(1e-3, 1e2), "svm": tune.choice(kernels)},
        # Each process then imports scikit-learn only once.
        tune_config=tune.TuneConfig(
            metric="accuracy", mode="max", num_samples=40, search_alg=OptunaSearch(seed=0), reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=storage, verbose=1),
    ).fit()

best = results.get_best_result()
print(f"Cross-validated accuracy: {best.metrics['accuracy']:.1%}, with {best.config}")
