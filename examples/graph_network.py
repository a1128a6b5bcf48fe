"""A graph network labels 4,000 digits from 100 labels, on a fixed graph of their nearest neighbours."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim

NEIGHBOURS, LABELLED = 10, 100
(images, labels), _ = gl.datasets.load_mnist()
features, nodes = nn.normalize(images.reshape(len(images), -1)), len(images)
known = np.concat([np.flatnonzero(labels == digit)[: LABELLED // 10] for digit in range(10)])
unknown = np.setdiff1d(np.arange(nodes), known)

nearest = gl.jit(lambda x: gl.topk(x @ x.T, NEIGHBOURS).indices)(features).ravel()
adjacency = gl.sparse.CSR(
    gl.full(len(nearest), 1 / NEIGHBOURS), nearest, gl.arange(nodes + 1) * NEIGHBOURS, (nodes, nodes)
)


class GraphNetwork(nn.Module):
    """Each hop averages every node's neighbours. The adjacency is a constant."""

    def __init__(self, hops):
        self.adjacency, self.hops = adjacency, hops
        self.first, self.second = nn.Linear(features.shape[1], 32), nn.Linear(32, 10)

    def spread(self, x):
        return gl.scan(lambda x, _: (self.adjacency @ x, None), x, length=self.hops)[0]

    def forward(self, x):
        return self.spread(self.second(nn.relu(self.spread(self.first(x)))))


def trained(model):
    optimizer = optim.Adam(model, lr=0.02)
    gradient = gl.grad(lambda model: nn.cross_entropy(model(features)[known], labels[known]))
    step = gl.jit(lambda: optimizer.step(gradient(model)))
    for _ in range(100):
        step()
    return model


gl.seed(0)
for hops in (0, 3):
    logits = trained(GraphNetwork(hops))(features)
    print(f"{hops} hops: {gl.accuracy(logits[unknown], labels[unknown]):.1%} of the other digits")
