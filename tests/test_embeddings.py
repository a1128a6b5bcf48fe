"""Embeddings, their sparse gradients and the optimisers that take those, against PyTorch."""

import copy
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn.embeddings import EmbeddingBag, embedding_bag
from gradloom.ops.repeats import last_occurrence
from gradloom.ops.row_gradients import rows_as_leaves
from gradloom.sparse import RowGradient
from harness import assert_close, plan_of, slow

TABLE = np.random.default_rng(0).normal(size=(9, 3))
# Rows repeat within a batch, sit some steps out, and come back.
BATCHES = [np.array(own) for own in ([1, 4, 1, 2, 1], [7, 0, 0, 2, 8, 7], [4, 4, 1], [2, 5, 0, 7])]
INDICES = BATCHES[0]


def table_of(device="cpu", **options):
    table = nn.Embedding(*TABLE.shape, sparse=True, dtype=gl.float64, **options)
    table.load_state_dict({"weight": TABLE})
    return table.to_device(device)


def loss(table, indices):
    return gl.sin(table(indices)).sum()


def dense_gradient(indices):
    return np.cos(TABLE) * np.bincount(np.ravel(indices), minlength=len(TABLE))[:, None]


OPTIMISERS = {
    "SGD": ("SGD", {}),
    "SGD with momentum": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    "SparseAdam": ("SparseAdam", {"betas": (0.8, 0.9), "eps": 1e-2, "maximize": True}),
}


def check_steps(case, compile, device="cpu"):
    name, options = OPTIMISERS[case]
    ours = table_of(device, padding_idx=2)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), False, padding_idx=2, sparse=True)
    optimizer = getattr(optim, name)(ours, 0.1, **options)
    oracle = getattr(torch.optim, name)(theirs.parameters(), 0.1, **options)
    step = compile(lambda indices: optimizer.step(gl.grad(loss)(ours, indices)))
    for indices in BATCHES:
        step(gl.asarray(indices, device=device))
        oracle.zero_grad()
        theirs(torch.tensor(indices)).sin().sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            oracle.step()
        assert_close(ours.weight, theirs.weight.detach(), 1e-13)
    return step


@pytest.mark.parametrize("case", OPTIMISERS)
def test_steps_are_pytorchs_eagerly_and_for_any_batch_size(case):
    check_steps(case, lambda step: step)
    assert check_steps(case, lambda step: gl.jit(step, dynamic=True)).compilations == 1


@pytest.mark.parametrize("case", slow(*OPTIMISERS))
def test_steps_on_the_gpu(case, mode, cuda):
    check_steps(case, mode, cuda)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_a_step_does_no_work_in_proportion_to_the_table(kind):
    rows, indices = 200_000, gl.asarray(INDICES[None])
    bag = EmbeddingBag(rows, 2, sparse=True)
    optimizer = kind(bag)

    def losses(bag, indices):
        looped = gl.scan(lambda total, _: (total * loss(bag, indices), None), 1.0, length=2)[0]
        return loss(bag, indices) + gl.checkpoint(loss)(bag, indices + 1) + looped

    def step(indices):
        optimizer.step(optim.clip_grad_norm(gl.grad(losses)(bag, indices), 1.0)[0])

    plan = plan_of(step, indices)
    assert max(np.prod(kernel.domain) for part in plan.with_nested() for kernel in part.kernels) < 1000
    assert plan.arena_bytes < rows
    tracemalloc.start()
    step(indices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * rows


def test_repeats_are_found_however_the_indices_collide(rng):
    find = gl.jit(last_occurrence, dynamic=True)
    for indices in (
        rng.integers(0, 900, 3000),
        rng.integers(0, 50, 99) << 40,
        np.zeros(7, int),
        np.arange(2),
    ):
        last = {index: place for place, index in enumerate(indices)}
        for run in (find, last_occurrence):
            assert run(gl.asarray(indices)).tolist() == [last[index] for index in indices]
    assert "call-back" not in gl.explain(find, gl.asarray(indices))


def test_the_last_of_repeated_indices_holds_the_rows_gradient(mode):
    gradient = mode(gl.grad(loss))(table_of(), INDICES)["weight"]
    assert (gradient.shape, gradient.indices.tolist()) == (TABLE.shape, INDICES.tolist())
    assert_close(gradient.values, dense_gradient(INDICES)[INDICES] * [[0], [1], [0], [1], [1]], 1e-14)
    assert_close(pickle.loads(pickle.dumps(gradient)).to_dense(), dense_gradient(INDICES), 1e-14)


def test_no_indices_move_nothing(mode):
    table = table_of()
    optimizer = optim.SparseAdam(table)
    mode(lambda: optimizer.step(gl.grad(loss)(table, np.zeros((0, 2), int))))()
    assert_close(table.weight, TABLE, 0)


def test_gradients_add_scale_and_clip_like_dense_ones():
    a, b = (gl.grad(loss)(table_of(), indices)["weight"] for indices in BATCHES[:2])
    total, expected = (3 * a + b) / 2, (3 * dense_gradient(BATCHES[0]) + dense_gradient(BATCHES[1])) / 2
    mapped = gl.tree.map(lambda a, b: (3 * a + b) / 2, rows_as_leaves([a]), rows_as_leaves([b]))
    assert_close(mapped[0].to_dense(), expected, 1e-14)
    assert_close(TABLE + total, TABLE + expected, 1e-14)
    assert_close(optim.clip_grad_value(total, 0.9).to_dense(), expected.clip(-0.9, 0.9), 1e-14)
    clipped, norm = optim.clip_grad_norm({"weight": total}, 0.5)
    assert_close(norm, np.linalg.norm(expected), 1e-14)
    assert_close(clipped["weight"].to_dense(), expected * 0.5 / np.linalg.norm(expected), 1e-6)
    assert RowGradient([[1, -2], [1, 0]], [[1.0, 2], [3, 4]], (4,)).to_dense().tolist() == [4, 4, 2, 0]


PAIRS = np.array([[1, 4], [1, 2], [7, 7]])
USES = {
    "several lookups": (lambda table: sum(loss(table, own) for own in PAIRS), True),
    "vmap": (lambda table: gl.vmap(loss, (None, 0))(table, PAIRS).sum(), True),
    "checkpoint": (lambda table: gl.checkpoint(loss)(table, PAIRS), True),
    "jit": (lambda table: gl.jit(loss)(table, PAIRS), True),
    "a dense use too": (lambda table: loss(table, PAIRS[:2]) + 2 * gl.sin(table.weight[7]).sum(), False),
    "scan": (lambda table: gl.scan(lambda _, own: (None, loss(table, own)), None, PAIRS)[1].sum(), True),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_is_right_and_sparse_where_it_can_be(use, mode):
    function, is_sparse = USES[use]
    gradient = mode(gl.grad(function))(table_of())["weight"]
    assert isinstance(gradient, RowGradient) == is_sparse
    assert_close(gradient.to_dense() if is_sparse else gradient, dense_gradient(PAIRS), 1e-14)


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_recurrence_that_looks_up_its_own_choices(loop):
    def trip(table, state, frame):
        return (state + frame + table[state.argmax()]).sin()

    theirs = [torch.tensor(x, requires_grad=True) for x in (TABLE, TABLE[0], TABLE[1:6])]
    state = theirs[1]
    for frame in theirs[2]:
        state = trip(theirs[0], state, frame)
    state.sum().backward()

    def last(table, state, frames):
        def step(state, frame):
            return gl.sin(state + frame + nn.embedding(state.argmax(), table, sparse=True)), None

        if loop == "scan":
            return gl.scan(step, state, frames)[0].sum()
        return gl.while_loop(
            lambda c: c[0] < 5, lambda c: (c[0] + 1, step(c[1], frames[c[0]])[0]), (0, state)
        )[1].sum()

    found = gl.jit(gl.grad(last, (0, 1, 2)), dynamic=True)(TABLE, TABLE[0], TABLE[1:6])
    for ours, x in zip(found, theirs, strict=True):
        assert_close(np.zeros(x.shape) + ours, x.grad, 1e-13)


def test_gradients_for_each_example_and_second_derivatives():
    table, slope = table_of(), gl.grad(loss)
    found = gl.vmap(slope, (None, 0))(table, PAIRS)["weight"]
    assert_close(found, [dense_gradient(own) for own in PAIRS], 1e-14)
    curvature = -np.tan(TABLE) * dense_gradient(PAIRS)
    _, along = gl.jvp(lambda table: slope(table, PAIRS), (table,), ({"weight": TABLE},))
    assert_close(along["weight"].to_dense(), curvature * TABLE, 1e-13)
    second = gl.grad(lambda table: slope(table, PAIRS)["weight"].values.sum())(table)
    assert_close(gl.zeros(TABLE.shape) + second["weight"], curvature, 1e-13)


def test_sparse_adam_leaves_the_zero_rows_of_a_dense_gradient_alone():
    tables = table_of(), table_of()
    sparse, dense = (optim.SparseAdam(table, 0.1) for table in tables)
    for indices in BATCHES:
        gradient = gl.grad(loss)(tables[0], indices)["weight"]
        sparse.step([gradient])
        dense.step([gradient.to_dense()])
    assert_close(tables[1].weight, tables[0].weight, 1e-15)


def test_fit_trains_a_table_with_other_layers_and_resumes_to_the_same_bits(rng, tmp_path):
    x = rng.integers(0, 9, (16, 4))
    start = nn.Sequential(EmbeddingBag(12, 3, sparse=True), nn.Linear(3, 2))

    def fitted(epochs, checkpoint=None):
        gl.seed(0)
        model, options = copy.deepcopy(start), {"batch_size": 8, "checkpoint": checkpoint, "progress": False}
        optimizer, data = optim.SparseAdam(model, 0.05), (x, x[:, 0] % 2)
        return model, gl.fit(model, nn.cross_entropy, optimizer, data, epochs=epochs, **options)["loss"]

    fitted(2, tmp_path / "run.safetensors")
    (resumed, _), (whole, losses) = fitted(5, tmp_path / "run.safetensors"), fitted(5)
    assert losses[-1] < losses[0]
    assert_close(resumed[0].weight, whole[0].weight, 0)
    assert (whole[0].weight != start[0].weight).any(1).tolist() == [True] * 9 + [False] * 3


FLAT = np.array([2, 1, 4, 1, 2, 2, 7, 3, 7, 0])
BAGS = {
    "a matrix": (FLAT.reshape(5, 2), None, {}),
    "a padded matrix": (FLAT.reshape(5, 2), None, {"padding_idx": 2}),
    "offsets": (FLAT, [0, 0, 4, 6, 6, 10], {"padding_idx": -7}),
    "a last offset": (FLAT, [0, 3, 3, 10], {"include_last_offset": True}),
    "no indices": (FLAT[:0], [0, 0], {}),
}


def check_bags(case, how, compile, device="cpu"):
    indices, offsets, options = BAGS[case]
    table, factors = TABLE.round(), np.cos(indices)  # rounded, so that rows tie
    weight, scales = (torch.tensor(x, requires_grad=True) for x in (table, factors))
    given = torch.tensor(indices), weight, offsets and torch.tensor(offsets)
    expected = F.embedding_bag(
        *given, mode=how, per_sample_weights=scales if how == "sum" else None, **options
    )
    expected.sin().sum().backward()

    def bagged(table, factors, indices, offsets):
        scales = factors if how == "sum" else None
        bags = embedding_bag(
            indices, table, offsets, mode=how, sparse=True, per_sample_weights=scales, **options
        )
        return gl.sin(bags).sum(), bags

    operands = (x if x is None else gl.asarray(x, device=device) for x in (table, factors, indices, offsets))
    (by_table, by_factors), bags = compile(gl.grad(bagged, (0, 1), has_aux=True))(*operands)
    assert_close(bags, expected.detach(), 1e-14)
    assert_close(by_table.to_dense(), weight.grad, 1e-14)
    if how == "sum":
        assert_close(by_factors, scales.grad, 1e-14)


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize("case", BAGS)
def test_bags_are_pytorchs(case, how):
    check_bags(case, how, lambda function: function)
    if case in ("a padded matrix", "offsets"):
        check_bags(case, how, lambda function: gl.jit(function, dynamic=True))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize("case", BAGS)
def test_bags_on_both_devices(case, how, mode, cuda):
    check_bags(case, how, mode)
    check_bags(case, how, mode, cuda)


def stepped(kind, **options):
    table = table_of()
    kind(table, **options).step(gl.grad(loss)(table, INDICES))


def summed(*batches):
    gl.tree.map(operator.add, *(gl.grad(loss)(table_of(), np.array(own)) for own in batches))


BAG = EmbeddingBag(9, 3)
REFUSED = {
    "max_norm=1 is not supported": lambda: nn.Embedding(3, 2, max_norm=1),
    "scale_grad_by_freq=True is not supported": lambda: EmbeddingBag(3, 2, scale_grad_by_freq=True),
    "'sum', 'mean' or 'max'": lambda: EmbeddingBag(3, 2, mode="min"),
    "indices from 0 to 8, got 9": lambda: BAG([[9]]),
    "without offsets": lambda: BAG(FLAT),
    "first offset to be 0": lambda: BAG(FLAT, [1, 2]),
    "offsets decrease": lambda: BAG(FLAT, [0, 3, 2]),
    "beyond the 10 indices": lambda: BAG(FLAT, [0, 11]),
    "last offset to be 10": lambda: embedding_bag(FLAT, TABLE, [0, 9], include_last_offset=True),
    "per_sample_weights expects mode='sum'": lambda: BAG(FLAT, [0], np.ones(10)),
    "use SparseAdam, SGD or Adagrad": lambda: stepped(optim.Adam),
    "SGD.step: weight_decay moves every row": lambda: stepped(optim.SGD, weight_decay=0.1),
    "Adagrad.step: weight_decay moves every row": lambda: stepped(optim.Adagrad, weight_decay=0.1),
    "eps above zero": lambda: stepped(optim.SparseAdam, eps=0),
    "same rows, got 1 indices that differ": lambda: summed([1, 2], [1, 3]),
    "same rows, got RowGradient": lambda: summed([1, 2], [1]),
    "index 3 is out of range": lambda: RowGradient([3], [[1.0]], (3, 1)),
    "a row of a table of shape": lambda: RowGradient([0], [[1.0]], (3, 2)),
    "never made dense unasked": lambda: np.asarray(RowGradient([0], [1.0], (3,))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("bfloat16", 1e-2)])
def test_workers_push_rows_and_take_the_dense_step(precision, tolerance, rng):
    x, tables = rng.integers(0, 9, (16, 4)), []
    for sparse in (False, True):
        gl.seed(0)
        model = EmbeddingBag(12, 2, sparse=sparse)
        strategy = gl.distributed.ParameterServer(2, push_precision=precision if sparse else "float32")
        optimizer, data = optim.SGD(model, 0.5), (x, x[:, 0] % 2)
        gl.fit(model, nn.cross_entropy, optimizer, data, batch_size=4, strategy=strategy, progress=False)
        tables.append(model.weight)
    np.testing.assert_allclose(*tables, atol=tolerance)


def test_row_gradients_are_summed_and_subtracted(mode):
    def results(table, values):
        first, second = (gl.sparse.RowGradient(rows, values, (3, 1)) for rows in ([2, 2], [0, 1]))
        return sum([first, second]).to_dense(), (first - second).to_dense(), table - first, first - table

    found = mode(results)(gl.ones((3, 1)), gl.asarray([[1.0], [2.0]]))
    assert [x.reshape(3).tolist() for x in found] == [[1, 2, 3], [-1, -2, 3], [1, 1, -2], [-1, -1, 2]]
