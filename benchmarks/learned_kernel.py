"""The learned kernel on TabArena's tables, on insurance claims, and as a quantile regressor.

DIRECTORY has the subdirectories "tabarena", "applied" and "tables". The output is Markdown.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import linear_model, metrics
from sklearn.pipeline import make_pipeline

import mercer
from benchmarks.tables import build_encoder, convert_for_peers

#: The exposure, the claim count and the claim cost of each table.
_CLAIMS = {
    "car_claims": ("exposure", "numclaims", "claimcst0"),
    "motorcycle_claims": ("duration", "antskad", "skadkost"),
}
_QUANTILE_TABLES = ["california", "college", "concrete", "hitters", "protein", "wages"]
_QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]


def _print_table(header, rows):
    for values in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(values) + " |", flush=True)


def _format_mean(ratios):
    return f"{np.exp(np.log(ratios).mean()):.3f}"


def compare_on_tabarena(directory):
    """Print the error on TabArena's first split, over that which it publishes for TabICLv2."""
    directory = directory / "tabarena"
    published = pd.read_csv(directory / "published.csv")
    errors = published.pivot(index="table", columns="method", values="metric_error")
    for name in errors.index:
        X = pd.read_parquet(directory / f"{name}.parquet")
        y = X.pop("target").to_numpy()
        is_test = pd.read_parquet(directory / f"splits/{name}.parquet")["repeat0"].to_numpy() == 0
        is_numeric = y.dtype.kind == "f"
        model = mercer.AutoKernelRegressor() if is_numeric else mercer.AutoKernelClassifier()
        model.fit(X[~is_test], y[~is_test])
        if is_numeric:
            error = metrics.root_mean_squared_error(y[is_test], model.predict(X[is_test]))
        elif len(model.classes_) == 2:
            error = 1 - metrics.roc_auc_score(y[is_test], model.decision_function(X[is_test]))
        else:
            error = metrics.log_loss(y[is_test], model.predict_proba(X[is_test]))
        errors.loc[name, "Mercer"] = error
    ratios = errors.div(errors["TABICLV2 (default)"], axis=0)
    prefixes = "Mercer", "AutoGluon", "TA-TABM (tuned +", "XGB (tuned +"
    ratios = ratios[[next(m for m in ratios if m.startswith(prefix)) for prefix in prefixes]]
    rows = [[name, *(f"{ratio:.3f}" for ratio in row)] for name, row in ratios.iterrows()]
    rows.append(["**Geometric mean**", *(_format_mean(ratios[method]) for method in ratios)])
    _print_table(["Table", *ratios], rows)


def _build_claim_models(power, categories):
    from lightgbm import LGBMRegressor

    loss = {"objective": "poisson"} if power == 1 else {"objective": "tweedie"}
    shallow = {"num_leaves": 4, "learning_rate": 0.03, "min_child_samples": 200}
    glm = linear_model.TweedieRegressor(
        power=power, alpha=1e-3 if power == 1 else 0.1, max_iter=500
    )
    return {
        "GLM": make_pipeline(build_encoder(categories), glm),
        "LightGBM": LGBMRegressor(verbose=-1, **loss, **shallow),
    }


def compare_on_claims(directory):
    """Print the deviances of frequency and cost: 18,000 rows fitted, the last 20,000 scored."""
    rows = []
    for name, (exposure, count, cost) in _CLAIMS.items():
        table = pd.read_parquet(directory / f"applied/{name}.parquet")
        X = table.drop(columns=[exposure, count, cost])
        peer_X, categories = convert_for_peers(X)
        weights = table[exposure].to_numpy()
        train = slice(18_000)
        test = slice(-20_000, None)
        for target, power in ((count, 1), (cost, 1.5)):
            y = table[target].to_numpy() / weights
            model = mercer.AutoKernelRegressor().fit(X[train], y[train], weights[train])
            predictions = [model.predict(X[test])]
            for peer in _build_claim_models(power, categories).values():
                option = "tweedieregressor__" * hasattr(peer, "steps") + "sample_weight"
                peer.fit(peer_X[train], y[train], **{option: weights[train]})
                predictions.append(peer.predict(peer_X[test]))
            predictions.append(np.full(20_000, np.average(y[train], weights=weights[train])))
            deviances = [
                metrics.mean_tweedie_deviance(
                    y[test], prediction, sample_weight=weights[test], power=power
                )
                for prediction in predictions
            ]
            rows.append([name, model.loss_, *(f"{deviance:.4g}" for deviance in deviances)])
    _print_table(["Table", "`loss_`", "Mercer", "GLM", "LightGBM", "Constant"], rows)


def compare_quantiles(directory):
    """Print the mean pinball loss over CatBoost's, with three quarters of each table fitted."""
    from catboost import CatBoostRegressor

    ratios = {}
    loss = "MultiQuantile:alpha=" + ",".join(map(str, _QUANTILES))
    for name in _QUANTILE_TABLES:
        X = pd.read_parquet(directory / f"tables/{name}.parquet")
        y = X.pop("target").to_numpy()
        peer_X, categories = convert_for_peers(X)
        n = len(y) * 3 // 4
        model = mercer.AutoKernelRegressor().fit(X[:n], y[:n])
        peer = CatBoostRegressor(
            loss_function=loss, cat_features=categories, verbose=0, allow_writing_files=False
        ).fit(peer_X[:n], y[:n])
        losses = []
        for quantiles in (model.predict_quantiles(X[n:], _QUANTILES), peer.predict(peer_X[n:])):
            errors = y[n:, None] - quantiles
            losses.append(np.mean(errors * (np.array(_QUANTILES) - (errors < 0))))
        ratios[name] = losses[0] / losses[1]
    rows = [[name, f"{ratio:.3f}"] for name, ratio in ratios.items()]
    rows.append(["**Geometric mean**", _format_mean(list(ratios.values()))])
    _print_table(["Table", "Pinball loss over CatBoost's"], rows)


def main():
    """Run the requested comparisons."""
    comparisons = {
        "tabarena": compare_on_tabarena,
        "claims": compare_on_claims,
        "quantiles": compare_quantiles,
    }
    parser = argparse.ArgumentParser(prog="benchmarks.learned_kernel", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="*", choices=comparisons, default=list(comparisons))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.only:
        comparisons[name](options.directory)
        print()


if __name__ == "__main__":
    main()
