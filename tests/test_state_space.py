"""State-space networks, against dense PyTorch and against RayBNN's results, which are read where they lie."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn.reachability import MOST_SEPARATE, step_sets
from gradloom.sparse import CSR, csr
from harness import reference_data

NAMES = {"H": "bias", **{letter: f"activation.{letter.lower()}" for letter in "ABCDE"}}


def near(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert np.shape(actual) == np.shape(expected)


def in_dense_torch(parameters, places, frames, outputs):
    values, bias, a, b, c, d, e = parameters
    weight = torch.zeros(9, 9, dtype=values.dtype).index_put(places, values, accumulate=True)
    state, states = torch.zeros(frames.shape[1], 9, dtype=values.dtype), []
    for frame in frames:
        z = torch.cat([frame, state[:, 2:]], 1) @ weight.T + bias
        state = (
            F.softplus(a * (z + b) - c.abs() * z * z, threshold=99)
            - F.softplus(d * (z - b), threshold=99)
            + e
        )
        states.append(state)
    return torch.stack(states)[2:, :, outputs], torch.stack(states)


@pytest.mark.parametrize("shape", [(4, 2), (1, 4, 2), (5, 4, 2)])
def test_outputs_states_and_gradients_match_a_dense_network(shape, mode, rng):
    places, outputs, x = rng.integers(9, size=(2, 40)), [7, 3], rng.normal(size=shape)
    model = nn.SparseStateSpace(CSR.from_coo(np.ones(40), *places, (9, 9)), 2, outputs, 3)
    for parameter in model.parameters().values():
        parameter[...] = rng.normal(size=parameter.shape) / 2
    tensors = [torch.tensor(np.asarray(t), requires_grad=True) for t in (*model.parameters().values(), x)]
    frames = tensors[-1].expand(3, 4, 2) if x.ndim == 2 else F.pad(tensors[-1], (0, 0, 0, 0, 0, 2))
    places = tuple(torch.tensor(np.asarray(t, int)) for t in (model.weight.rows, model.weight.indices))
    y, states = in_dense_torch(tensors[:-1], places, frames, outputs)
    expected = *torch.autograd.grad(y.sin().sum(), tensors), y.reshape(*shape[:-1], 2), states

    def loss(model, x):
        y, _, states = model(x, states=True)
        return gl.sin(y).sum(), (y, states)

    for ours, theirs in zip(
        gl.tree.leaves(mode(gl.grad(loss, (0, 1), True))(model, x)), expected, strict=True
    ):
        near(ours, theirs.detach().numpy())


def random_network(rng, edges, outputs, steps, size=12):
    places = rng.integers(size, size=(2, edges))
    model = nn.SparseStateSpace(CSR.from_coo(np.ones(edges), *places, (size, size)), 2, outputs, steps)
    for parameter in model.parameters().values():
        parameter[...] = rng.normal(size=parameter.shape) / 2
    return model


def check_against_all_neurons(model, x, mode=lambda function: function):
    """With `states`, every step runs every neuron, as the test above checks."""

    def loss(model, x, states):
        y = model(x, states=True)[0] if states else model(x)
        return gl.sin(y).sum(), y

    both = gl.grad(loss, (0, 1), True)
    found, expected = mode(both)(model, x, False), both(model, x, True)
    for ours, theirs in zip(gl.tree.leaves(found), gl.tree.leaves(expected), strict=True):
        near(ours, theirs, 1e-12)


@pytest.mark.parametrize(
    ("edges", "outputs", "steps"), [(0, 1, 2), (9, 3, 3), (20, [7, 0, 7], 1), (20, [7, 0, 7], 3), (60, 2, 5)]
)
def test_leaving_out_neurons_changes_no_result(steps, edges, outputs, rng):
    model = random_network(rng, edges, outputs, steps)
    for shape in ((3, 2), (0, 3, 2), (2, 3, 2)):
        check_against_all_neurons(model, rng.normal(size=shape))


@pytest.mark.parametrize(("edges", "steps", "shape"), [(5, 3, (3, 2)), (30, 2, (4, 3, 2))])
def test_leaving_out_neurons_changes_no_compiled_result(edges, steps, shape, rng):
    check_against_all_neurons(random_network(rng, edges, [9, 4], steps), rng.normal(size=shape), gl.jit)


def test_a_ring_that_takes_more_steps_than_are_kept_separate(rng):
    sources = np.array([0, 11, *range(2, 11)])
    ring = CSR.from_coo(np.full(11, 0.9), [2, 2, *range(3, 12)], sources, (12, 12))
    model, x = nn.SparseStateSpace(ring, 2, 1, MOST_SEPARATE + 2, "tanh"), rng.normal(size=(2, 3, 2))
    for frames in (x, x[0]):
        assert model(frames).all()
        near(model(frames), model(frames, states=True)[0], 0)


def test_each_step_has_only_the_neurons_that_reach_an_output_in_time():
    # The chain 0 → 1 → 2 → 3 → 5, with 4 → 0 into the input and 2 → 4 to a dead end.
    pattern = CSR.from_coo(np.ones(6), [1, 2, 3, 5, 0, 4], [0, 1, 2, 3, 4, 2], (6, 6)).pattern
    repeated, sequence = (step_sets(pattern, 1, [5], 4, repeats) for repeats in (True, False))
    assert [(x.neurons.tolist(), len(x.entries)) for x in repeated.last] == [([n], 1) for n in (1, 2, 3, 5)]
    assert [x.neurons.tolist() for x in sequence.last] == [[2, 3, 5], [3, 5], [5]]
    assert (repeated.looped, sequence.looped.neurons.tolist()) == (None, [0, 1, 2, 3, 5])
    assert step_sets(pattern, 1, [5], 4, True) is repeated


def test_compiled_code_follows_another_pattern_of_the_same_size(rng):
    model, other = (random_network(rng, 30, 2, 2) for _ in range(2))
    compiled, x = gl.jit(model), rng.normal(size=(3, 2))
    compiled(x), compiled(x)
    assert compiled.compilations == 1
    model.load_state_dict(other.state_dict())
    near(compiled(x), other(x, states=True)[0])


def test_the_activation_starts_as_promised_and_c_can_leave_zero(mode):
    z = gl.linspace(-800, 800, 801)[:, None] / gl.asarray([1, 200])
    near(mode(nn.UniversalActivation(2))(z), z, 1e-6)
    near(mode(nn.UniversalActivation(2, "tanh"))(z), np.tanh(z), 0.005)
    softplus = np.logaddexp(4 * np.asarray(z, float), 0) - np.log(2)
    np.testing.assert_allclose(nn.UniversalActivation(2, "softplus")(z), softplus, rtol=1e-6, atol=1e-6)
    slopes = mode(gl.grad(lambda m: m(gl.asarray([2.0])).sum()))(nn.UniversalActivation(1))
    near(slopes["c"], [-4 / (1 + np.exp(-2))], 1e-6)


def test_adam_with_constant_divisors(mode):
    x, expected, mean, square = nn.Parameter(np.array([1.0, -2])), np.array([1.0, -2]), 0, 0
    optimizer = optim.Adam([x], lr=0.01, eps=1e-13, constant_correction=True)
    step = mode(lambda: optimizer.step([x**3]))
    for _ in range(5):
        step()
        mean, square = 0.9 * mean + 0.1 * expected**3, 0.999 * square + 0.001 * expected**6
        expected = expected - 0.01 * (mean / 0.1) / (np.sqrt(square / 0.001) + 1e-13)
    near(x, expected, 1e-13)


def reference(name):
    with np.load(reference_data(f"raybnn/{name}.npz")) as file:
        return dict(file)


def network(case, inputs, outputs, steps):
    size = len(case["H"])
    weight = (
        csr(case["W"]) if "W" in case else CSR(case["values"], case["indices"], case["indptr"], (size, size))
    )
    model = nn.SparseStateSpace(weight, inputs, outputs, int(steps))
    model.load_state_dict({name: case[letter] for letter, name in NAMES.items()}, strict=False)
    return model


def test_reference_activation(mode):
    case, model = reference("uaf"), nn.UniversalActivation(7, dtype=gl.float64)
    model.load_state_dict({letter.lower(): case[letter] for letter in "ABCDE"})
    near(mode(model)(case["Z"].T), case["f"].T)
    by_name, by_z = mode(gl.vmap(gl.grad(lambda m, z: m(z).sum(), (0, 1)), (None, 1), 1))(model, case["Z"])
    for letter, slopes in {**by_name, "z": by_z}.items():
        near(slopes, case[f"d{letter.upper()}"])


def test_reference_states(mode):
    case = reference("forward")
    _, before, after = mode(network(case, 5, 1, 1))(case["X"].mT, states=True)
    near(before, case["Z"].mT), near(after, case["Q"].mT)


@pytest.mark.parametrize("name", ["grad_tiled", "grad_batch", "standin_large", "standin_sequence"])
def test_reference_gradients(name, mode):
    case = reference(name)
    x, y = case["X"].mT, case["Y"].reshape(-1, *case["Y"].shape[-2:]).mT
    model = network(case, x.shape[-1], y.shape[-1], case.get("proc_num", 2))
    x, y = (x[0], y[0]) if name == "standin_large" else (x[: len(y)], y)
    (loss, predicted), found = mode(
        gl.value_and_grad(lambda m: (nn.mse_loss(out := m(x), y), out), has_aux=True)
    )(model)
    near(found["weight.values"], case["gW"][case["W"] != 0] if "W" in case else case["gvalues"])
    for letter in NAMES.keys() & {key[1:] for key in case if key[0] == "g"}:
        near(found[NAMES[letter]], case[f"g{letter}"])
    if "loss" in case:
        near(loss, case["loss"]), near(predicted, case["Yhat"].mT.reshape(y.shape))


def test_reference_losses(mode):
    case = reference("losses")

    def both(loss, kind):
        return mode(gl.value_and_grad(loss))(case[f"{kind}_pred"].T, case[f"{kind}_y"].T)

    near(both(nn.cross_entropy, "softmax")[1], case["softmax_grad"].T, 1e-6)
    for ours, name in zip(
        both(nn.binary_cross_entropy_with_logits, "sigmoid"), ("loss", "grad"), strict=True
    ):
        near(ours, case[f"sigmoid_{name}"])
    for loss, name in ((nn.l1_loss, "mae"), (nn.mse_loss, "mse"), (nn.rmse_loss, "rmse")):
        near(both(loss, "reg")[0], case[name])
    near(both(nn.mse_loss, "reg")[1], case["mse_grad"])


def test_reference_iris_scores_45_of_45(mode):
    case = reference("iris")
    model = network(case, 4, case["active"][-3:], 4)
    optimizer = optim.Adam(model, lr=0.01, eps=1e-13, constant_correction=True)
    gradient = gl.grad(lambda m: nn.binary_cross_entropy_with_logits(m(case["X_train"].T), case["Y_train"].T))
    step = mode(lambda: optimizer.step(gradient(model)))
    for _ in range(50):
        step()
    assert (model(case["X_test"].T).argmax(1) == case["Y_test"].argmax(0)).sum().item() == 45
