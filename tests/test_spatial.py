"""Placing and wiring cells, and changing networks while they train."""

import copy
import itertools
import pickle
import warnings

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim, spatial
from harness import assert_close


def sees(cells, first, second, radius):
    span, others = cells[second] - cells[first], np.delete(cells, [first, second], 0) - cells[first]
    along = np.clip(others @ span / (span @ span), 0, 1)
    return (np.linalg.norm(others - along[:, None] * span, axis=1) > radius).all()


@pytest.mark.parametrize(("radius", "density", "reach"), [(0.1, 0.28, 4), (0.1, 8, np.inf), (0.4, 0.28, 6)])
def test_wiring_equals_a_check_of_every_segment_against_every_cell(radius, density, reach):
    neurons, glia = spatial.place(150, radius, density)
    cells, pairs = np.concat([neurons, glia]), list(itertools.permutations(range(len(neurons)), 2))
    near = [(i, j) for i, j in pairs if np.linalg.norm(cells[i] - cells[j]) <= reach]
    expected = [pair for pair in near if sees(cells, *pair, radius)]
    assert 0 < len(expected) < len(near)
    assert sorted(zip(*spatial.wire(neurons, glia, reach, radius), strict=True)) == expected
    assert set() < set(zip(*spatial.wire(neurons, glia, reach, radius, rays=8), strict=True)) < set(expected)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(cells, 2)) > 2.1 * radius


def edges_of(network):
    weight = network.weight
    return dict(
        zip(
            zip(weight.rows.tolist(), weight.indices.tolist(), strict=True),
            weight.values.tolist(),
            strict=True,
        )
    )


def check_rules(network):
    edges, first, stop = edges_of(network), network.inputs, network.inputs + network.hidden
    assert len(edges) == network.weight.nnz and list(edges) == sorted(edges)
    assert all(target >= first and source < stop for target, source in edges)
    assert len(network.positions) == len(network.bias) == len(network.activation.e) == stop + network.outputs
    assert network(gl.ones((2, first))).shape == (2, network.outputs)


@pytest.mark.parametrize("rays", [None, 16])
def test_a_new_network_follows_the_rules_and_the_seed(rays):
    network = spatial.Network(9, 2, 200, rays=rays, inward=True)
    check_rules(network)
    depth, edges, hidden = (
        np.linalg.norm(network.positions, axis=1),
        edges_of(network),
        range(9, 9 + network.hidden),
    )
    assert_close(depth[:9], [network.radius] * 9)
    assert all((n, n) in edges for n in hidden)
    assert all(
        depth[target] <= depth[source] for target, source in edges if source in hidden and target in hidden
    )
    assert abs(network.hidden - len(network.glia)) <= 1
    gl.seed(0)
    assert edges_of(spatial.Network(9, 2, 200, rays=rays, inward=True)) == edges


CHANGES = {
    "grow": lambda network: network.grow(60),
    "prune edges": lambda network: network.prune(0.8, noisy=True),
    "prune neurons": lambda network: network.prune(neurons=0.3),
    "rewire": lambda network: network.rewire(),
    "widen": lambda network: network.resize(9, 4),
    "narrow": lambda network: network.resize(3, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_learned_and_the_optimisers_state_survive_a_change(change, mode, tmp_path):
    network = spatial.Network(6, 3, 100, rays=8)
    optimizer = optim.Adam(network, lr=0.01)
    step = mode(lambda x: optimizer.step(gl.grad(lambda m: (m(x) ** 2).sum())(network)))

    def train():
        step(gl.random.normal((4, network.inputs)))

    def remembered():
        """Values are all distinct, so each names its edge or neuron."""
        state = optimizer.state_dict()["state"]
        return [
            dict(zip(network.parameters()[name].tolist(), state[name]["exp_avg"].tolist(), strict=True))
            for name in ("weight.values", "bias")
        ]

    train()
    network.bias += gl.random.uniform(network.bias.shape)
    before, count = remembered(), network.weight.nnz
    CHANGES[change](network)
    check_rules(network)
    for old, new in zip(before, remembered(), strict=True):
        assert all(moment == old.get(value, 0) for value, moment in new.items())
        assert old.keys() <= new.keys() if change in ("grow", "widen") else old.keys() & new.keys()
    assert np.sign(network.weight.nnz - count) == {"grow": 1, "widen": 1, "rewire": 0}.get(change, -1)

    values = network.weight.values.copy()
    train()
    assert (network.weight.values != values).any()
    gl.save(network.state_dict(), tmp_path / "network")
    other, x = spatial.Network(2, 2, 10), gl.ones((1, network.inputs))
    other.load_state_dict(gl.load(tmp_path / "network"))
    assert other(x).tolist() == network(x).tolist()


@pytest.mark.parametrize("change", ["grow", "widen"])
def test_growing_and_widening_keep_the_function_and_the_new_edges_learn(change):
    network, x = spatial.Network(6, 3, 100, rays=8, dtype=gl.float64), gl.random.normal((6, 2, 9))
    network.bias += gl.random.uniform(network.bias.shape)
    before = [network(frames[..., :6]) for frames in (x, x[0])]
    CHANGES[change](network)
    x = x[..., : network.inputs]
    for frames, expected in zip((x, x[0]), before, strict=True):
        np.testing.assert_allclose(network(frames)[..., :3], expected, rtol=0, atol=1e-13)
    slopes = np.asarray(gl.grad(lambda m: (m(x) ** 2).sum())(network)["weight.values"])
    silent, sources = np.asarray(network.weight.values) == 0, np.asarray(network.weight.indices)
    assert set(sources[silent & (slopes != 0)]) == set(sources[silent]) != set()


def test_only_hidden_neurons_start_as_softplus_and_the_weights_are_halved():
    networks = []
    for init in ("tanh", "softplus"):
        gl.seed(0)
        networks.append(network := spatial.Network(3, 2, 30, init=init))
        network.grow(10)
        network.resize(4, 3)
    assert_close(network.weight.values, np.asarray(networks[0].weight.values) / 2)
    z = np.linspace(-2, 2, len(network.bias), dtype=np.float32)
    expected = np.concat([z[:4], np.logaddexp(4 * z[4:-3], 0) - np.log(2), z[-3:]])
    assert_close(network.activation(z), expected)


def test_a_copied_optimiser_follows_its_own_network():
    network, x = spatial.Network(4, 2, 80), gl.random.normal((8, 4))
    pairs = [(network, optim.Adam(network))]

    def train(network, optimizer):
        optimizer.step(gl.grad(lambda m: (m(x) ** 2).sum())(network))

    train(*pairs[0])
    pairs += [copy.deepcopy(pairs[0]), pickle.loads(pickle.dumps(pairs[0]))]
    for pair in pairs:
        gl.seed(2)
        pair[0].grow(20)
        train(*pair)
    assert len({str(network(x).tolist()) for network, _ in pairs}) == 1


@pytest.mark.parametrize(("cells", "steps"), [(50, 4), (200, 12), (2000, 16)])
def test_every_input_reaches_the_outputs(cells, steps):
    network = spatial.Network(8, 2, cells, steps, dtype=gl.float64)
    assert gl.grad(lambda x: network(x).sum())(gl.ones((1, 8), gl.float64)).all()


def test_pruning_takes_the_weakest_and_rewiring_adds_only_weaker():
    network = spatial.Network(6, 3, 200)
    sizes, cells = np.sort(abs(network.weight.values)), network.hidden + len(network.glia)
    network.rewire(0.1)
    kept = sizes[round(0.1 * len(sizes)) :]
    assert np.sort(abs(network.weight.values))[-len(kept) :].tolist() == kept.tolist()
    network.prune(0.9)
    assert abs(network.weight.values).min() >= sizes[round(0.9 * len(sizes))]
    speaking = {source for target, source in edges_of(network) if target != source}
    assert speaking >= set(range(6, 6 + network.hidden))
    assert network.hidden + len(network.glia) == cells


def test_a_network_reaches_85_percent_on_the_digits():
    (images, labels), (held_out, answers) = gl.datasets.load_mnist()
    network = spatial.Network(784, 10)
    data = images.reshape(-1, 784), labels
    gl.fit(
        network, nn.cross_entropy, optim.Adam(network, 0.003), data, epochs=4, batch_size=64, progress=False
    )
    assert gl.accuracy(gl.predict(network, held_out.reshape(-1, 784)), answers).item() >= 0.85


def test_a_drawing_has_every_cell_and_the_strongest_edges(tmp_path):
    network = spatial.Network(4, 2, 40)
    *cells, lines = spatial.draw(network, tmp_path / "network.png", edges=25).axes[0].collections
    assert [len(part.get_offsets()) for part in cells] == [len(network.glia), network.hidden, 4, 2]
    assert (len(lines.get_segments()), (tmp_path / "network.png").read_bytes()[1:4]) == (25, b"PNG")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda n: n.prune(1.5), ValueError, "fractions from 0 to 1"),
        (lambda n: n.resize(0), ValueError, "at least one input"),
        (lambda n: n.grow(-1), ValueError, "zero or more"),
        (lambda n: n.grow(10**13), MemoryError, "place needs"),
        (lambda n: n(gl.ones((2, 5))), ValueError, r"expected \(batch, 4\)"),
        (lambda n: gl.jit(n.rewire)(), gl.TracingError, "between calls"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(mistake, error, message):
    network = spatial.Network(4, 2, 40)
    before = edges_of(network)
    with pytest.raises(error, match=message):
        mistake(network)
    assert edges_of(network) == before


def test_a_checkpoint_that_undoes_growth_warns(tmp_path, rng):
    x = rng.normal(size=(8, 3)).astype(np.float32)

    def train(network, optimizer, epochs):
        path = tmp_path / "run.safetensors"
        gl.fit(network, nn.mse_loss, optimizer, (x, x[:, :2]), epochs=epochs, checkpoint=path, progress=False)

    network = gl.spatial.Network(3, 2, cells=40, steps=2)
    train(network, optimizer := optim.SGD(network, 0.1), 1)
    network.grow(40)
    with pytest.warns(UserWarning, match="went back to those"):
        train(network, optimizer, 2)
    untrained = gl.spatial.Network(3, 2, cells=20, steps=2)  # as in a new process
    with warnings.catch_warnings(action="error"):
        train(untrained, optim.SGD(untrained, 0.1), 2)
    assert untrained.weight.shape == network.weight.shape
