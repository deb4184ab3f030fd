"""String kernels find a motif in generated DNA.

Half of the sequences contain a motif of ten bases, at any position, on either strand, with one base
resampled. Gaps and mismatches tolerate that base, and reverse complements match both strands.
The k-mers with the largest weights then spell the motif, TTGACAGCTA or TAGCTGTCAA.
"""

import numpy as np
from matplotlib import pyplot
from sklearn.model_selection import cross_val_score

from mercer import SVC, kmer_weights
from mercer.kernels import GappedKmer, Mismatch, Spectrum

rng = np.random.default_rng(0)
letters = rng.choice(list("ACGT"), (200, 60))
y = np.repeat([1, 0], 100)
for row in letters[:100]:
    start = rng.integers(50)
    row[start : start + 10] = list(rng.choice(["TTGACAGCTA", "TAGCTGTCAA"]))
    row[start + rng.integers(10)] = rng.choice(list("ACGT"))
sequences = ["".join(row) for row in letters]
kernels = {
    "Spectrum(3)": Spectrum(3),
    "Mismatch(8, 1)": Mismatch(8, 1),
    "GappedKmer(8, 6)": GappedKmer(8, 6),
    "The same, on both strands": GappedKmer(8, 6, reverse_complement=True),
}
models = [SVC(kernel=kernel.normalized()) for kernel in kernels.values()]
scores = [cross_val_score(svm, sequences, y).mean() for svm in models]
weights = kmer_weights(models[-1].fit(sequences, y))[:8]

figure, (accuracy_ax, weights_ax) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
accuracy_ax.bar_label(accuracy_ax.barh(list(kernels), scores), fmt="{:.0%}", padding=3)
accuracy_ax.set(title="Cross-validated accuracy", xlim=(0, 1.1))
weights_ax.barh(weights.index[::-1], weights[::-1])
weights_ax.set_title("8-mers with the largest weights")
figure.savefig("dna.png")
