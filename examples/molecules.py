"""Graph and fingerprint kernels classify generated molecules by the positions of their atoms.

Each is a ring of six carbons with a tail and two oxygens. The oxygens are on adjacent carbons
(ortho), one apart (meta) or opposite (para). Atom counts are uninformative, and each round of the
Weisfeiler–Lehman kernel reaches one bond further. The Tanimoto kernel compares fingerprints, here
with a bit for each pair of elements and the distance between them. It needs NetworkX.
"""

import networkx as nx
import numpy as np
from matplotlib import pyplot
from sklearn.model_selection import cross_val_score

from mercer import SVC
from mercer.kernels import Tanimoto, WeisfeilerLehman

rng = np.random.default_rng(0)
oxygen_distances = {"ortho": 1, "meta": 2, "para": 3}


def make_molecule(oxygen_distance):
    """Build a ring with oxygens on carbons `oxygen_distance` bonds apart, and a random tail."""
    graph = nx.cycle_graph(6)
    tail = rng.choice(["C", "C", "N"], rng.integers(2, 6)).tolist()
    graph.add_edges_from([(0, 6), (oxygen_distance, 7)])
    nx.add_path(graph, [int(rng.integers(oxygen_distance + 1, 6)), *range(8, 8 + len(tail))])
    nx.set_node_attributes(graph, dict(enumerate([*"CCCCCCOO", *tail])), "label")
    return graph


def compute_fingerprint(graph):
    """Return a bit for each (element, element, distance in bonds) that may occur in `graph`."""
    bits = np.zeros((3, 3, 16), bool)
    element_codes = {v: "CNO".index(element) for v, element in graph.nodes("label")}
    for u, distances in nx.all_pairs_shortest_path_length(graph):
        for v, distance in distances.items():
            bits[element_codes[u], element_codes[v], distance] = True
    return bits.ravel()


y = list(oxygen_distances) * 40
graphs = [make_molecule(oxygen_distances[name]) for name in y]
iteration_counts = range(4)
models = [SVC(C=100, kernel=WeisfeilerLehman(n_iter).normalized()) for n_iter in iteration_counts]
scores = [cross_val_score(svm, graphs, y).mean() for svm in models]
bits = np.array([compute_fingerprint(graph) for graph in graphs])
scores.append(cross_val_score(SVC(C=100, kernel=Tanimoto()), bits, y).mean())

figure, axes = pyplot.subplots(1, 4, figsize=(10, 3.2), layout="constrained")
for ax, name, graph in zip(axes[:3], oxygen_distances, graphs[:3], strict=True):
    atoms = nx.get_node_attributes(graph, "label")
    colors = [{"C": "lightgray", "N": "skyblue", "O": "salmon"}[atoms[node]] for node in graph]
    nx.draw_kamada_kawai(graph, ax=ax, labels=atoms, node_color=colors, node_size=220)
    ax.set_title(name)
axes[3].bar_label(axes[3].bar([*map(str, iteration_counts), "bits"], scores), fmt="{:.0%}")
axes[3].set(title="Held-out accuracy", xlabel="rounds, or a fingerprint", ylim=(0, 1.1))
figure.savefig("molecules.png")
