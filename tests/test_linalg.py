"""`gl.linalg` against PyTorch and NumPy, at sizes for its own loops and for LAPACK."""

import numpy as np
import pytest
import scipy.linalg
import torch

import gradloom as gl
from gradloom import linalg
from harness import assert_close, run_python, slow


def definite(x):
    return x @ x.mT + x.shape[-1] * (gl if isinstance(x, gl.Tensor) else torch).eye(int(x.shape[-1]))


def with_signs_fixed(vectors):
    return vectors * vectors[..., :1, :]


# Each takes a library's `linalg`, stacks of square matrices, and stacks of matrices with three columns.
FUNCTIONS = {
    "cholesky": lambda L, a, b: L.cholesky(definite(a)),
    "upper cholesky": lambda L, a, b: L.cholesky(definite(a), upper=True),
    "solve": lambda L, a, b: L.solve(a, b),
    "solve for a vector": lambda L, a, b: L.solve(a.mT, b[0, :, 0]),
    "solve with one matrix": lambda L, a, b: L.solve(a[0], b),
    "inv": lambda L, a, b: L.inv(a),
    "det": lambda L, a, b: L.det(a / 2),
    "slogdet": lambda L, a, b: L.slogdet(a).sign * L.slogdet(a).logabsdet,
    "upper triangle": lambda L, a, b: L.solve_triangular(definite(a), b, upper=True),
    "unit triangle": lambda L, a, b: L.solve_triangular(a.mT / 4, b, upper=False, unitriangular=True),
    "cholesky_solve": lambda L, a, b: getattr(L, "cholesky_solve", torch.cholesky_solve)(
        b, L.cholesky(definite(a))
    ),
    "eigh": lambda L, a, b: with_signs_fixed(L.eigh(a + a.mT).eigenvectors) * L.eigvalsh(a + a.mT)[..., None],
    "svd, tall": lambda L, a, b: with_signs_fixed(L.svd(b, full_matrices=False).U) * L.svdvals(b)[:, None],
    "svd, wide": lambda L, a, b: with_signs_fixed(L.svd(b.mT, full_matrices=False).Vh.mT),
    "qr, tall": lambda L, a, b: L.qr(b).Q * L.qr(b).R.sum(),
    "qr, wide": lambda L, a, b: L.qr(b.mT).R * L.qr(b.mT).Q.sum(),
    "pinv": lambda L, a, b: L.pinv(b) + L.pinv(b.mT).mT ** 2,
    "lstsq": lambda L, a, b: L.lstsq(b, a).solution,
    "matrix_exp": lambda L, a, b: L.matrix_exp((a - a.mT) * 3) + L.matrix_exp(a / 100),
    "matrix_power": lambda L, a, b: sum(L.matrix_power(definite(a) / 30, n) for n in (-1, 0, 5)),
    "matrix_norm": lambda L, a, b: sum(L.matrix_norm(b, ord=p) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)),
    "cross": lambda L, a, b: L.cross(b, b[:1] ** 2),
}


def check(name, order, mode, device="cpu", dtype=np.float64, tolerance=1e-8):
    function, rng = FUNCTIONS[name], np.random.default_rng(order)
    arrays = rng.normal(size=(2, order, order)).astype(dtype), rng.normal(size=(2, order, 3)).astype(dtype)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    result = function(torch.linalg, *leaves)
    options = {"materialize_grads": True, "create_graph": True}
    slopes = torch.autograd.grad(result.sin().sum(), leaves, **options)
    curvatures = torch.autograd.grad(sum(x.sin().sum() for x in slopes), leaves, **options)

    def first(a, b):
        return gl.grad(lambda *x: gl.sin(function(linalg, *x)).sum(), (0, 1))(a, b)

    def everything(a, b):
        second = gl.grad(lambda *x: sum(gl.sin(slope).sum() for slope in first(*x)), (0, 1))(a, b)
        return function(linalg, a, b), *first(a, b), *second

    found = mode(everything)(*(gl.asarray(x, device=device) for x in arrays))
    for ours, theirs in zip(found, (result, *slopes, *curvatures), strict=True):
        assert ours.dtype == dtype
        assert_close(ours.to_device("cpu"), theirs.detach().numpy(), tolerance)


@pytest.mark.parametrize("order", [4, 19])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(name, order):
    check(name, order, lambda function: function)


@pytest.mark.parametrize("order", [4, 19])
@pytest.mark.parametrize("name", ["cholesky_solve", "solve", "slogdet", "qr, tall"])
def test_each_kernel_compiled(name, order):
    check(name, order, gl.jit)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_all_compiled(name, cuda):
    check(name, 9, gl.jit)
    check(name, 18, lambda function: gl.jit(function, dynamic=True))
    check(name, 3, gl.jit, cuda)


@pytest.mark.parametrize("order", [3, 40])
def test_float32_and_vmap(order, mode, rng):
    a, b = rng.normal(size=(order, order)), rng.normal(size=(5, order))
    a = a @ a.T + order * np.eye(order)

    def twice(a, b):
        return linalg.solve(a, b), linalg.cholesky_solve(b, linalg.cholesky(a))

    for found in mode(gl.vmap(twice, (None, 0)))(a.astype(np.float32), b.astype(np.float32)):
        assert found.dtype == gl.float32
        assert_close(found, np.linalg.solve(a, b.T).T, 1e-5)


@pytest.mark.parametrize("order", [10, 20])
def test_an_ill_conditioned_system_leaves_a_small_residual(order, mode):
    a = scipy.linalg.hilbert(order) + 1e-13 * np.eye(order)
    for x in mode(lambda a, b: (linalg.solve(a, b), linalg.cholesky_solve(b, linalg.cholesky(a))))(
        a, a.sum(1)
    ):
        assert abs(a @ np.asarray(x) - a.sum(1)).max() < 1e-14 * order


@pytest.mark.parametrize("order", [2, 20])
def test_a_matrix_without_a_factor_raises_or_gives_nan(order, mode):
    stack = np.stack([np.eye(order), np.ones((order, order))])
    for function, message in ((linalg.cholesky, "positive definite"), (linalg.inv, "a singular one")):
        with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}.*check=False"):
            mode(function)(stack)
        good, bad = np.asarray(mode(lambda x, f=function: f(x, check=False))(stack))
        assert np.array_equal(good, np.eye(order)) and np.isnan(bad).all()
    assert mode(linalg.det)(stack).tolist() == [1, 0]
    assert [x.tolist() for x in mode(linalg.slogdet)(stack)] == [[1, 0], [0, -np.inf]]
    assert mode(linalg.matrix_rank)(stack).tolist() == [order, 1]
    stack[1, -1, 0] = np.nan
    for function in (linalg.eigvalsh, linalg.svdvals, linalg.pinv, linalg.matrix_exp):
        assert np.isnan(mode(function)(stack)).any(axis=-1).reshape(2, -1).any(1).tolist() == [False, True]


ALONE = [
    "cholesky",
    "inv",
    "det",
    "slogdet",
    "eigh",
    "svd",
    "qr",
    "pinv",
    "matrix_rank",
    "matrix_norm",
    "trace",
    "diagonal",
]


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), *slow((2, 3, 3))])
def test_empty_and_complex_stacks(shape, mode, rng):
    a = rng.normal(size=shape) + 1j * rng.normal(size=shape) if 0 not in shape else np.zeros(shape)
    a = a @ a.mT.conj() + np.eye(shape[-1])
    for name in ALONE:
        found = gl.tree.leaves(mode(getattr(linalg, name))(a))
        if name == "matrix_rank" and not shape[-1]:  # which NumPy refuses
            assert found[0].tolist() == [0, 0]
            continue
        for ours, theirs in zip(found, gl.tree.leaves(getattr(np.linalg, name)(a)), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_equal_singular_values_leave_these_gradients_finite(mode):
    def total(a):
        return linalg.pinv(a).sum() + linalg.svdvals(a).sum() + linalg.eigvalsh(a).sum()

    assert_close(mode(gl.grad(total))(np.eye(3)), 2 * np.eye(3) - 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_orthogonal_factors_call_no_python(dynamic, rng):
    def factors(L, a):
        return [
            *L.eigh(a[:, :4, :4]),
            *L.svd(a),
            *L.svd(a.mT, full_matrices=False),
            *L.qr(a, mode="complete"),
        ]

    compiled = gl.jit(lambda a: factors(linalg, a), dynamic=dynamic)
    for shape in [(3, 11, 6), (5, 40, 9)] if dynamic else [(3, 11, 6)]:
        a = rng.normal(size=shape).astype(np.float64 if dynamic else np.float32)
        expected = factors(np.linalg, a)
        a[0, 0, 3] = np.inf
        assert "NumPy" not in str(gl.explain(compiled, a))
        for ours, theirs in zip(compiled(a), expected, strict=True):
            assert np.isnan(ours[0]).all()
            np.testing.assert_allclose(ours[1:], theirs[1:], atol=1e3 * np.finfo(a.dtype).eps, strict=True)
    assert compiled.compilations == 1


def cofactors(a):
    places = range(len(a))
    minors = [[np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in places] for i in places]
    return minors * (-1.0) ** np.add.outer(places, places)


def test_the_gradient_of_det_at_singular_matrices(mode, rng):
    a = rng.integers(-4, 5, (8, 4, 4)).astype(float)
    a[0, :, 0] = a[1, :, 2] = a[2, 1] = a[3, :, :2] = a[4] = 0
    a[5], a[6] = np.triu(a[5] + 9, 1), np.outer([1, 2, 4, 8], [1, 2, 3, 4]) + np.diag([0, 0, 1, 1])
    assert_close(mode(gl.vmap(gl.grad(linalg.det)))(a), np.array([cofactors(x) for x in a]), 1e-12)


def test_the_curvature_of_det_at_a_singular_matrix_is_not_taken_for_zero():
    assert gl.isnan(gl.hessian(linalg.det)(np.zeros((2, 2)))[0, 0, 1, 1])


def test_small_matrices_are_part_of_their_loop_and_large_ones_call_no_python():
    def walk(a):
        return gl.scan(lambda x, _: (linalg.inv(linalg.cholesky(definite(x))), None), a, length=5)[0]

    assert "inlined" in str(gl.explain(walk, gl.eye(3)))
    plan = str(gl.explain(walk, gl.eye(50)))
    assert "LAPACK" in plan and "NumPy" not in plan


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(gl.ones((2, 3))), "inv: expected square matrices"),
        (lambda: linalg.svd(gl.ones(3)), "svd: expected matrices"),
        (lambda: linalg.solve(gl.ones((5, 2, 2)), gl.ones((5, 2))), r"b\[..., None\]"),
        (lambda: linalg.cholesky(gl.eye(2, dtype=gl.bfloat16)), "convert with astype"),
        (lambda: linalg.matrix_norm(gl.eye(2), ord=3), "as ord, got 3"),
        (lambda: gl.grad(lambda x: linalg.svd(x).S.sum())(gl.ones((2, 3))), "full_matrices=False"),
        (lambda: gl.grad(lambda x: abs(linalg.det(x * 1j)))(gl.eye(2)), "no gradient for complex"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()


SCIKIT_LEARN = """
    import numpy as np
    import sklearn
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import Ridge

    import gradloom as gl

    x = np.random.default_rng(0).normal(size=(60, 5)) * [1, 2, 3, 4, 5]
    y = np.digitize(x[:, 0] + x[:, 1], [-1, 1])
    uses = [
        lambda x, y: PCA(2, svd_solver="full").fit(x).transform(x),
        lambda x, y: PCA(2, svd_solver="covariance_eigh").fit(x).transform(x),
        lambda x, y: Ridge(solver="svd").fit(x, y).predict(x),
        lambda x, y: LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
    ]
    for use in uses:
        with sklearn.config_context(array_api_dispatch=True):
            found = use(gl.asarray(x), gl.asarray(y))
        np.testing.assert_allclose(found, use(x, y), atol=1e-9)
        print(type(found).__name__)
"""


def test_scikit_learn_computes_with_our_tensors():
    assert run_python(SCIKIT_LEARN, SCIPY_ARRAY_API="1").split() == ["Tensor"] * 4
