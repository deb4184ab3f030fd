"""Generated documents on three topics, as a sparse bag of words under a cosine kernel.

The figure shows the Gram matrix without its diagonal. Documents on one topic share more words.
"""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import cross_val_score

from mercer import SVC, plot
from mercer.kernels import Linear

rng = np.random.default_rng(0)
word_distributions = rng.dirichlet(np.full(3000, 0.05), 3)
y = np.arange(150) % 3
documents = [
    " ".join(f"w{word}" for word in rng.choice(3000, 30, p=word_distributions[topic]))
    for topic in y
]
X = TfidfVectorizer().fit_transform(documents)
kernel = Linear().normalized()
ax = plot.gram(kernel(X) - np.eye(150), [f"topic {topic + 1}" for topic in y])
ax.set_title(f"Accuracy {cross_val_score(SVC(kernel=kernel), X, y).mean():.0%}")
ax.figure.savefig("bag_of_words.png")
