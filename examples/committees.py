"""One support vector machine, a bagged ensemble, and a boosted one.

The single SVM is plotted with its margins, and its support vectors are circled.
"""

from matplotlib import pyplot
from sklearn.datasets import make_moons
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier

from mercer import SVC, plot

X, y = make_moons(200, noise=0.25, random_state=0)
models = {
    "SVC": SVC(C=10),
    "bagging": BaggingClassifier(SVC(C=10), 25, max_samples=0.3, random_state=0),
    "AdaBoost": AdaBoostClassifier(SVC(C=500, gamma=0.5), random_state=0),
}
figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.5), layout="constrained")
for ax, (title, model) in zip(axes, models.items(), strict=True):
    plot.decision_boundary(model.fit(X, y), X, y, ax=ax).set_title(title)
    ax.get_legend().remove()
figure.savefig("committees.png")
