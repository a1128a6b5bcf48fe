"""Sparse matrices and layers, against SciPy and dense matrices."""

import copy
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import gradloom as gl
from gradloom import nn, optim
from gradloom.sparse import CSR, csr
from harness import assert_close, plan_of


def untidy(rng, rows, columns, entries):
    """With unsorted columns, repeated entries and empty rows."""
    indptr = np.sort(np.concat([[0, entries], rng.integers(0, entries + 1, rows - 1)]))
    parts = rng.normal(size=entries), rng.integers(0, columns, entries), indptr
    return CSR(*parts, (rows, columns)), scipy.sparse.csr_array(parts, (rows, columns)).toarray()


def test_every_way_in_and_out_means_what_it_does_in_scipy(rng):
    matrix, dense = untidy(rng, 7, 4, 30)
    order = rng.permutation(30)
    triples = (np.asarray(part)[order] for part in (matrix.values, matrix.rows, matrix.indices))
    sources = dense, gl.asarray(dense), matrix, scipy.sparse.coo_matrix(dense), matrix.to_scipy().tocsc()
    for made in (matrix, matrix.T.T, CSR.from_coo(*triples, (7, 4)), *map(csr, sources)):
        assert_close(made.to_dense(), dense, 1e-14)
        assert_close(made.T.to_scipy().toarray(), dense.T, 1e-14)
    assert (csr(dense).nnz, csr([[0, 2]]).dtype) == (np.count_nonzero(dense), gl.float32)


@pytest.mark.parametrize("shape", [(5,), (5, 3), (2, 5, 3), (5, 0)])
@pytest.mark.parametrize("entries", [0, 17])
def test_products_from_either_side(shape, entries, mode, rng):
    (matrix, dense), x = untidy(rng, 4, 5, entries), rng.normal(size=shape)
    turned = x.mT if x.ndim > 1 else x
    for ours, expected in zip(
        mode(lambda m: (m @ x, turned @ m.T))(matrix), (dense @ x, turned @ dense.T), strict=True
    ):
        assert_close(ours, expected, 1e-14)


@pytest.mark.parametrize(("columns", "dtype"), [(1, np.float64), (67, np.float32), (150, np.float64)])
def test_large_products_and_gradients_on_threads(columns, dtype, target, rng):
    (matrix, dense), x = untidy(rng, 700, 500, 20_001), rng.normal(size=(columns, 500)).T
    back = np.cos(dense @ x)
    expected = (back @ x.T)[matrix.rows.numpy(), matrix.indices.numpy()], dense.T @ back
    gradients = gl.jit(gl.grad(lambda m, x: gl.sin(m @ x).sum(), (0, 1)))
    by_matrix, by_x = gradients(matrix.with_values(matrix.values.astype(dtype)), x.astype(dtype))
    assert_close(by_matrix.values, expected[0], 200 * np.finfo(dtype).eps)
    assert_close(by_x, expected[1], 200 * np.finfo(dtype).eps)


def test_both_gradients_share_a_pass_and_a_loop_reorders_the_entries_once(rng):
    (matrix, dense), x = untidy(rng, 9, 9, 40), rng.normal(size=(9, 35))

    def loss(matrix, x):
        return gl.scan(lambda x, _: (gl.tanh(matrix @ x), None), x, length=3)[0].sum()

    gradients = gl.grad(loss, (0, 1))
    (by_matrix, by_x), expected = gl.jit(gradients)(matrix, x), gradients(dense, x)
    assert_close(by_matrix.values, expected[0][matrix.rows, matrix.indices], 1e-13)
    assert_close(by_x, expected[1], 1e-13)
    *_, backward = plan_of(gradients, matrix, x).with_nested()
    names = {node.primitive.name for kernel in backward.kernels for node in kernel.nodes}
    assert "sparse_product_and_sample" in names and not names & {"sparse_sample", "take"}


def test_higher_derivatives_and_per_sample_gradients(mode, rng):
    (matrix, _), x = untidy(rng, 4, 4, 9), rng.normal(size=(3, 4))
    gl.check_gradients(lambda m, x: gl.tanh(x @ m) @ m.T, (matrix, x), order=3 if mode(abs) is abs else 1)
    slope = gl.grad(lambda values, row: gl.sin(matrix.with_values(values) @ row).sum())
    assert_close(
        mode(gl.vmap(slope, (None, 0)))(matrix.values, x), [slope(matrix.values, row) for row in x], 1e-13
    )


def test_indices_are_run_time_data(rng):
    apply, x = gl.jit(lambda matrix, x: matrix @ x), rng.normal(size=(5, 2))
    for _ in range(3):
        matrix, dense = untidy(rng, 4, 5, 9)
        assert_close(apply(matrix, x), dense @ x, 1e-14)
    assert apply.compilations == 1


def test_a_matrix_is_a_constant_until_it_is_made_a_parameter(mode, rng):
    model, (matrix, dense) = nn.Module(), untidy(rng, 3, 3, 5)
    model.adjacency, model.weight = matrix, nn.Parameter(matrix)
    optimizer, x = optim.SGD(model, lr=1.0), rng.normal(size=3)
    mode(lambda: optimizer.step(gl.grad(lambda m: (m.weight @ (m.adjacency @ x)).sum())(model)))()
    assert list(model.parameters()) == ["weight.values"]
    assert_close(matrix.values - model.weight.values, (dense @ x)[matrix.indices.numpy()], 1e-14)


def test_sparse_linear_is_linear_and_loads_another_structure(mode, rng, tmp_path):
    layer, other, x = (
        nn.SparseLinear(20, 6, density=0.3),
        nn.SparseLinear(20, 6),
        gl.random.normal((2, 3, 20)),
    )
    assert_close(mode(layer)(x), x @ layer.weight.to_dense().T + layer.bias)
    run, optimizer = mode(other), optim.Adam(other)
    step = mode(lambda: optimizer.step(gl.grad(lambda m: m(x).sum())(other)))
    step(), run(x)
    gl.save(layer.state_dict(), tmp_path / "layer")
    other.load_state_dict(gl.load(tmp_path / "layer"))
    assert (other.weight.nnz, run(x).tolist()) == (36, mode(copy.deepcopy(layer))(x).tolist())
    step()
    assert (other.weight.values != layer.weight.values).all()


def test_a_damaged_structure_is_refused_and_nothing_is_loaded():
    layer = nn.SparseLinear(5, 2)
    before = gl.tree.map(gl.Tensor.tolist, layer.state_dict())
    for change in ({"weight.indices": np.array([0, 5])}, {"weight.values": np.ones(9)}, {"bias": np.ones(9)}):
        with pytest.raises(ValueError, match=r"CSR|load_state_dict"):
            layer.load_state_dict(nn.SparseLinear(5, 2).state_dict() | change)
    assert gl.tree.map(gl.Tensor.tolist, layer.state_dict()) == before


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([0, 1, 2], [0, 3, 2], "row pointers decrease, from 3 to 2 at row 1"),
        ([0, 3, 2], [0, 1, 3], "entry 1 of the column indices is 3, out of range"),
        ([0, -1, 2], [0, 1, 3], "is -1, out of range"),
        ([0, 1], [0, 1, 3], "lengths disagree"),
        ([0, 1, 2], [0, 3], "lengths disagree"),
        ([0, 1, 2], [1, 2, 3], "from 0 to 3"),
        ([0, 1, 2], [0, 2, 9], "from 0 to 3"),
        ([0.0, 1, 2], [0, 1, 3], "vector of integers"),
    ],
)
def test_a_malformed_matrix_is_refused(indices, indptr, message, mode):
    with pytest.raises(ValueError, match=message):
        mode(lambda values: CSR(values, indices, indptr, (2, 3)))(gl.ones(3))


def test_matrices_of_different_patterns_are_not_paired(mode):
    same, other, x = csr(np.eye(2)), csr(1 - np.eye(2)), np.array([1.0, 2])
    slope = mode(lambda a, b: gl.jvp(lambda m: m @ x, (a,), (b,))[1])
    assert slope(same, 3 * csr(np.eye(2))).tolist() == [3, 6]
    with pytest.raises(ValueError, match="2 entries that differ"):
        slope(same, other)
    with pytest.raises(ValueError, match="a value for each of 2 entries"):
        mode(lambda m: m @ x)(gl.tree.map(lambda values: values[:1], same))


def test_assigning_to_a_sparse_parameter_writes_it():
    layer = nn.SparseLinear(csr([[0.0, 4]]))
    layer.weight = layer.weight * 0.5
    assert layer.parameters()["weight.values"].tolist() == [2]
    with pytest.raises(ValueError, match=r"shape \(1, 3\), got \(1, 2\)"):
        nn.SparseLinear(3, 1).load_state_dict(layer.state_dict())


def test_checked_indices_cannot_be_changed_afterwards():
    indices = np.array([0, 1], np.int32)
    matrix = CSR([1.0, 2.0], indices, [0, 2], (1, 2))
    indices[1] = 10**9
    assert (matrix @ gl.ones(2)).item() == 3
    with pytest.raises(ValueError, match="read-only"):
        copy.deepcopy(matrix).indices[0] = 7


def test_memory_grows_with_the_neurons_and_never_with_their_square(rng):
    def sizes(neurons):
        parts = (
            np.ones(8 * neurons, np.float32),
            rng.integers(neurons, size=8 * neurons),
            np.arange(neurons + 1) * 8,
        )
        tracemalloc.start()
        try:
            model = nn.SparseStateSpace(CSR(*parts, (neurons, neurons)), 5, 2, 3)
            gradient = gl.grad(lambda m: m(gl.ones((4, 5))).sum())
            gradient(model)
            return np.array([tracemalloc.get_traced_memory()[1], plan_of(gradient, model).arena_bytes])
        finally:
            tracemalloc.stop()

    assert (sizes(50_000) / sizes(5_000)).max() < 11


def test_sums_slices_and_additions_are_those_of_the_dense_matrix(mode, rng):
    (a, dense), (b, other) = untidy(rng, 7, 4, 30), untidy(rng, 7, 4, 9)
    slices = slice(2, 5), (slice(None, None, -2), slice(None)), slice(-2, 99), slice(4, 4)

    def results(a, b):
        sums = [a.sum(), a.sum(0), a.sum(-1, keepdims=True), a.sum((0, 1), keepdims=True)]
        return [*sums, *(a[rows] for rows in slices), a + b, a - 2 * a, other - a, a - other]

    for ours, expected in zip(mode(results)(a, b), results(dense, other), strict=True):
        assert_close(ours.to_dense() if isinstance(ours, CSR) else ours, expected, 1e-14)


def test_eager_slices_and_additions_store_what_scipy_does(rng):
    a, b = (scipy.sparse.random_array((9, 6), density=0.4, format="csr", rng=rng) for _ in range(2))
    for ours, theirs in ((csr(a) + csr(b), a + b), (csr(a)[1:8:3], a[1:8:3])):
        assert ours.indptr.tolist() == theirs.indptr.tolist()
        assert ours.indices.tolist() == theirs.indices.tolist()
    assert (csr(a)[:0] + csr(b)[:0]).nnz == 0


@pytest.mark.parametrize(
    "compile", [lambda f: f, lambda f: gl.jit(f, dynamic=True)], ids=["eager", "any size"]
)
def test_gradients_through_sums_slices_and_additions(compile, rng):
    (a, dense), (b, _) = untidy(rng, 7, 4, 30), untidy(rng, 7, 4, 9)
    found = compile(gl.grad(lambda a, b: gl.sin((a + b)[1:-2].sum(0)).sum()))(a, b)
    slopes = np.cos((dense + b.to_scipy())[1:-2].sum(0))
    rows, columns = a.rows.numpy(), a.indices.numpy()
    assert_close(found.values, slopes[columns] * ((rows >= 1) & (rows < 5)), 1e-14)


def test_a_long_row_is_summed_accurately():
    matrix = csr(np.full((1, 300_000), 0.1, np.float32))
    assert_close(matrix.sum(1), [30_000.0], 1e-6)


def test_what_would_not_stay_sparse_is_refused():
    matrix = csr(np.eye(3))
    for index in (0, [0, 1], (slice(None), slice(1)), ()):
        with pytest.raises(TypeError, match="a slice of rows"):
            matrix[index]
    for other in (1, csr(np.eye(2))):
        with pytest.raises(ValueError, match=r"a matrix of shape \(3, 3\)"):
            matrix + other


@pytest.mark.parametrize("entries", [0, 17, 5000])
def test_a_batch_of_values_with_its_gradients(entries, mode, rng):
    (matrix, _), x, values = (
        untidy(rng, 4, 5, entries),
        rng.normal(size=(5, 2)),
        rng.normal(size=(3, entries)),
    )
    parts = matrix.indices.numpy(), matrix.indptr.numpy()
    dense = np.stack([scipy.sparse.csr_array((own, *parts), (4, 5)).toarray() for own in values])
    back = np.cos(dense @ x)

    def loss(values, x):
        return gl.sin(gl.vmap(lambda own: matrix.with_values(own) @ x)(values)).sum()

    by_values, by_x = mode(gl.grad(loss, (0, 1)))(values, x)
    assert_close(by_values, (back @ x.T)[:, matrix.rows.numpy(), parts[0]], 1e-11)
    assert_close(by_x, (dense.mT @ back).sum(0), 1e-11)


def test_a_batch_of_small_matrices_is_one_product_of_any_size(rng):
    matrix, x = untidy(rng, 4, 5, 17)[0], rng.normal(size=5)
    slope = gl.grad(lambda own: gl.sin(matrix.with_values(own) @ x).sum())
    slopes = gl.jit(gl.vmap(slope), dynamic=True)
    for size in (3, 6):
        values = rng.normal(size=(size, 17))
        assert_close(slopes(values), [slope(own) for own in values], 1e-13)
    assert slopes.compilations == 1
    assert "scan" not in gl.explain(slopes, values)


def _derived(a, b):
    return [a[1:6:2], a[::-1][2:], a + b, (a[:4] - b[3:]).T[1:] / 2, sum([a.T[:3], b.T[1:]]), (a + b)[3:3].T]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_slices_and_additions_store_what_scipy_does(dynamic, rng):
    a, b = (scipy.sparse.random_array((7, 4), density=0.5, format="csr", rng=rng) for _ in range(2))
    for ours, theirs in zip(gl.jit(_derived, dynamic=dynamic)(csr(a), csr(b)), _derived(a, b), strict=True):
        theirs = theirs.tocsr().sorted_indices()
        assert type(ours) is CSR and ours.shape == theirs.shape
        assert ours.indptr.tolist() == theirs.indptr.tolist()
        assert ours.indices.tolist() == theirs.indices.tolist()
        assert_close(ours.values, theirs.data, 1e-14)


def test_slices_and_additions_are_mapped_and_multiplied_without_other_entries(mode, rng):
    a, b = (scipy.sparse.random_array((7, 4), density=0.5, format="csr", rng=rng) for _ in range(2))
    x, y = rng.normal(size=(2, 4, 3)), rng.normal(size=(5, 3))

    def results(matrix):
        return [matrix.sum(), matrix.sum(0), matrix.sum(1), matrix @ x, y @ matrix]

    found = mode(lambda a, b: results(gl.tree.map(gl.exp, (a + b)[2:5])))(csr(a), csr(b))
    dense = (a + b).toarray()[2:5]
    for ours, expected in zip(found, results(np.where(dense, np.exp(dense), 0)), strict=True):
        assert_close(ours, expected, 1e-13)
    first_row = mode(lambda matrix, x: (matrix[:1] @ x, x[::-1] @ matrix.T[1:].T))
    products = first_row(csr(np.diag([1.0, 2])), np.array([1, np.inf]))
    assert [product.tolist() for product in products] == [[1], [2]]


@pytest.mark.parametrize("use", [lambda m: m.values, lambda m: m.nnz, lambda m: m.with_values([1.0])])
def test_the_entries_of_a_compiled_slice_or_addition_cannot_be_listed(use):
    for function in (lambda a: use(a[:1]), lambda a: use(a + a.T)):
        with pytest.raises(TypeError, match="unknown number of entries"):
            gl.jit(function)(csr(np.triu(np.ones((2, 2)))))


def test_a_matrix_of_scipy_is_not_added_unconverted():
    with pytest.raises(TypeError, match=r"gl\.sparse\.csr"):
        csr(np.eye(2)) + scipy.sparse.eye_array(2)


def test_slices_and_additions_on_the_gpu_and_in_batches(mode, cuda, rng):
    (a, dense), (b, other) = untidy(rng, 5, 4, 12), untidy(rng, 5, 4, 6)
    x, scales = rng.normal(size=(4, 2)), np.array([1.0, -2.0])

    def products(a, b, x, scales):
        return gl.vmap(lambda scale: (a * scale + b)[1:4] @ x)(scales)

    found = mode(products)(*(part.to_device(cuda) for part in (a, b, gl.asarray(x), gl.asarray(scales))))
    assert_close(found, [(dense * scale + other)[1:4] @ x for scale in scales], 1e-13)
