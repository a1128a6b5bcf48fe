"""Tensors, models and commands on the GPU. The oracle is NumPy, or the same program on the CPU."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpu
import gradloom as gl
from gradloom import cli, nn, optim
from gradloom.backends.cuda import ptx
from gradloom.backends.cuda.kernels import generate
from gradloom.distributed import ParameterServer
from harness import assert_close, plan_of, slow

pytestmark = pytest.mark.usefixtures("cuda")
BOTH = "'cpu'.*'cuda'"


def on_gpu(*arrays):
    return [gl.asarray(array, device="cuda") for array in arrays]


def assert_alike(compute, tolerance=1e-5):
    """`compute(device)` gives the same on both, from one seed, and leaves its results where it was told."""
    outcomes = []
    for device in ("cpu", "cuda"):
        gl.seed(0)
        outcomes.append(gl.tree.leaves(compute(device)))
        assert outcomes[-1] and {x.device for x in outcomes[-1]} == {device}
    for expected, found in zip(*outcomes, strict=True):
        assert_close(found, expected, tolerance)


def uniform(rng, shape):
    return rng.random(shape, np.float32) * 2 - 1


def test_a_tensor_goes_there_and_back():
    array = np.arange(6, dtype=">f4").reshape(2, 3).T
    x = gl.asarray(array).to_device("cuda")
    assert (x.device, x.to_device("cuda") is x, x.to_device("cpu").device) == ("cuda", True, "cpu")
    assert x.tolist() == array.tolist() and float(x[2, 1]) == 5 and "device='cuda'" in repr(x)
    assert gl.__array_namespace_info__().devices() == ["cpu", "cuda"]
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), nn.Parameter(x), gl.asarray(x)):
        assert twin.device == "cuda" and np.array_equal(twin, array)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 1  # it could not reach the tensor
    with pytest.raises(ValueError, match="copy=False"):
        gl.asarray(array, device="cuda", copy=False)


def test_new_tensors_are_made_where_they_are_asked_for():
    def made(device):
        x = gl.ones((2, 3), device=device)
        return [
            *(x, gl.zeros_like(x), gl.full(2, 7, device=device), gl.arange(1, 4, 0.5, device=device)),
            *(gl.eye(3, device=device), gl.linspace(0, 1, 4, device=device), gl.empty((0, 2), device=device)),
            *(gl.astype(gl.ones(2), int, device=device), gl.pad(x, 1), gl.diag(x[0]), gl.tril(x)),
            *(*gl.nonzero(x), *gl.unique_all(x), x[x > 0], gl.repeat(x, [1, 2], axis=0)),
        ]

    assert_alike(made)


def test_the_same_seed_draws_the_same_numbers(mode):
    def draw(x):
        where = {"device": x.device}
        bits = gl.random.uniform(99, **where), gl.random.randint(9, 1000, **where), nn.dropout(x)
        return *bits, gl.random.bernoulli(9, **where), gl.random.permutation(9, **where)

    assert_alike(lambda device: [mode(draw)(gl.ones(50, device=device)) for _ in range(2)], tolerance=0)
    assert_alike(lambda device: gl.random.normal(99, device=device), tolerance=1e-6)


@pytest.mark.parametrize(
    "mix",
    [
        lambda here, there: here + there,
        lambda here, there: there @ here,
        lambda here, there: gl.concat([there, here]),
        lambda here, there: there.__setitem__(..., here),
        lambda here, there: here.__setitem__(..., there),
        lambda here, there: gl.grad(lambda x: (x * here).sum())(there),
    ],
)
def test_mixing_devices_is_an_error_that_names_both(mix, mode):
    for here in (gl.ones(3), gl.asarray(np.ones(3, np.float32)), gl.random.normal(3), gl.arange(3.0)):
        with pytest.raises(ValueError, match=BOTH):
            mode(mix)(here, gl.ones(3, device="cuda"))


def test_numpy_arrays_and_scalars_are_copied_to_the_gpu_but_tensors_never(mode):
    model = nn.Linear(3, 2)
    expected, forward = model(np.ones((4, 3), np.float32)), mode(model.to_device("cuda"))
    found = forward(np.ones((4, 3), np.float32)) * gl.asarray(1.0)
    assert found.device == "cuda"
    assert_close(found, expected)
    with pytest.raises(ValueError, match=BOTH):
        forward(gl.ones((4, 3)))


def test_a_traced_function_cannot_change_device():
    with pytest.raises(gl.TracingError, match="runs on one device"):
        gl.jit(lambda x: x.to_device("cpu"))(gl.ones(2, device="cuda"))
    assert gl.jit(lambda x: x.to_device("cuda") + 1)(np.ones(2)).device == "cuda"


def test_dlpack_copies_nothing():
    import cupy

    x = gl.zeros(4, device="cuda")
    lent = cupy.from_dlpack(x)
    lent[1] = 5
    gl.from_dlpack(lent)[2] = 7
    assert x.tolist() == [0, 5, 7, 0] and x.__dlpack_device__() == (2, 0)
    with pytest.raises(TypeError, match="from_dlpack"):
        gl.exp(lent)


@pytest.mark.skipif(not gpu.IS_REAL, reason="PyTorch cannot use the stand-in")
def test_dlpack_with_pytorch_copies_nothing():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    theirs = torch.zeros(3, device="cuda")
    ours = gl.from_dlpack(theirs)
    ours += 1
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr() and theirs.tolist() == [1, 1, 1]


LARGEST = (32, 64, 256, 256)


@pytest.mark.parametrize(
    "shapes",
    [((256, 512),) * 2, ((2, 3), (1, 3)), ((32, 128, 28, 28), (128, 1, 1)), *slow((LARGEST, (64, 1, 1)))],
)
def test_parity_of_a_sum_that_overwrites(shapes, mode, rng):
    def add(a, b, out):
        out[...] = a + b

    a, b = (uniform(rng, shape) for shape in shapes)
    mode(add)(*on_gpu(a, b), out := gl.ones(a.shape, device="cuda"))
    assert np.array_equal(out, a + b)


@pytest.mark.parametrize(
    "case", [((1024, 2048), (2048,), (0,), 1e-4), *slow((LARGEST, (64, 1, 1), (0, 2, 3), 0.1))]
)
def test_parity_of_a_reduction_that_accumulates(case, mode, rng):
    def accumulate(x, bias):
        bias += x.sum(axes, keepdims=True).reshape(bias.shape)

    large, other, axes, tolerance = case
    x, first = uniform(rng, large), uniform(rng, other)
    mode(accumulate)(*(tensors := on_gpu(x, first)))
    np.testing.assert_allclose(tensors[1], first + x.sum(axes, np.float64).reshape(other), 0, tolerance)


def test_long_sums_keep_their_accuracy(mode):
    total = mode(gl.sum)(gl.full(3_000_001, 0.1, device="cuda"))
    assert total.item() == pytest.approx(3_000_001 * float(np.float32(0.1)), rel=1e-7)


def test_column_views_are_written_in_place(mode, rng):
    def by_columns(a, b, c):
        for j in range(c.shape[1]):
            column = c[:, j : j + 1]
            column += a @ b[:, j : j + 1]
        c[1:, 0] = nn.sigmoid(c[:-1, 0])

    a, b, c = (uniform(rng, (40, n)) for n in (40, 5, 5))
    mode(by_columns)(*(tensors := on_gpu(a, b, c)))
    c += a @ b
    c[1:, 0] = 1 / (1 + np.exp(-c[:-1, 0]))
    assert_close(tensors[2], c)


def test_arguments_that_share_memory_see_each_others_writes(mode):
    def shift(a, b):
        a += 1
        return b * 2

    x = gl.arange(5.0, device="cuda")
    assert mode(shift)(x[:3], x[2:]).tolist() == [6, 6, 8] and x.tolist() == [1, 2, 3, 3, 4]
    with pytest.raises(ValueError, match="read-only"):
        mode(shift)(gl.broadcast_to(x[:1], (3,)), x[2:])


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->ki", "bij,bkj->bik", "ibj,jbk->kbi", "abj,jcd->cadb", "ijk,kjl->il"]
)
def test_products_of_any_layout(subscripts, rng):
    sizes = dict(zip("abcdijkl", range(2, 10), strict=True))
    a, b = (rng.normal(size=[2 * sizes[x] for x in own]) for own in subscripts.split("->")[0].split(","))
    for step in (1, 2, -1):

        def product(a, b, xp=gl, step=step):
            views = (
                x[tuple(slice(None, n // 2 if step == 1 else None, step) for n in x.shape)] for x in (a, b)
            )
            return xp.einsum(subscripts, *views)

        assert_close(gl.jit(product)(*on_gpu(a, b)), product(a, b, np), 1e-12)
        assert_close(gl.jit(lambda a, b, f=product: f(a, b) + 1)(*on_gpu(a, b)), product(a, b, np) + 1, 1e-12)


def test_repeated_indices_are_applied_in_order(mode, rng):
    def scatter(x, indices, rows):
        written = x.copy()
        written[indices] = rows
        return written, gl.scatter_add(x, indices, rows)

    arrays = uniform(rng, (7, 3)), rng.integers(-7, 7, 300), uniform(rng, (300, 3))
    assert_alike(lambda device: mode(scatter)(*(gl.asarray(x, device=device) for x in arrays)), tolerance=0)


def test_awkward_numbers_agree(mode):
    floats = np.array([-np.inf, -7.5, -0.0, 0, 1e-42, 0.1, 1, 3e30, np.inf, np.nan, -np.nan], np.float32)
    integers = np.array([-(2**63), -3, -1, 0, 1, 2, 64, 70])

    def compute(x, n):
        pairs = [op(v[:, None], v) for op in (gl.floor_divide, gl.remainder, gl.pow) for v in (x, n)]
        return *pairs, n[:, None] << n, n[:, None] >> n, gl.nextafter(x, 1), x.astype(int), gl.argsort(x)

    expected = compute(gl.asarray(floats), gl.asarray(integers))
    for found, wanted in zip(mode(compute)(*on_gpu(floats, integers)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_scalar_keeps_the_sign_of_its_zero(mode):
    assert mode(gl.copysign)(gl.ones(2, device="cuda"), -0.0).tolist() == [-1, -1]


def test_what_functions_make_for_themselves_is_beside_their_operands():
    def compute(device):
        x, model = gl.random.uniform((3, 3), device=device), nn.Linear(3, 1, device=device)
        gl.check_gradients(lambda model: model(x).sum(), (model,))
        return [
            gl.vjp(lambda x: (x * x).sum(), x)[1](1.0),
            *(gl.random.bernoulli((3, 3), x), gl.random.normal((3, 3), x, x), gl.imag(x)),
            *(
                gl.vmap(nn.dropout)(x),
                gl.vmap(lambda row: gl.ones(2))(x),
                gl.checkpoint(lambda x: x + gl.eye(3))(x),
            ),
            gl.cond(x.sum() > 0, lambda: gl.ones(3), lambda: gl.zeros(3)),
            gl.scan(lambda total, row: (total + row * gl.ones(3), None), x[0], x)[0],
            gl.while_loop(lambda y: y.sum() < 20, lambda y: y + gl.ones(3), x),
            gl.sequence.pack([x, x[:1]]).lengths,
        ]

    assert_alike(compute)


def test_a_bad_index_raises_and_the_function_still_works(mode):
    def total(x, indices):
        return gl.scan(lambda sum, index: (sum + x[index], None), 0.0, indices)[0]

    run, x = mode(total), gl.arange(4.0, device="cuda")
    with pytest.raises(IndexError, match="index 1000000000000 is out of range"):
        run(x, *on_gpu([1, 10**12, 2]))
    assert run(x, *on_gpu([1, 3, 2])).item() == 6


def test_branches_and_loops_with_their_gradients(mode, capsys):
    def settled(w, u):
        def body(state):
            h = gl.cond(state[1] % 2 == 0, lambda h: gl.tanh(h @ w + u), lambda h: 0.9 * h, state[0])
            return gl.scan(lambda h, row: (h + 0.01 * row, None), h, w[:2], reverse=True)[0], state[1] + 1

        h, trips = gl.while_loop(lambda state: state[1] < 30, body, (gl.zeros_like(u), 0))
        gl.debug.print("{} trips", trips)
        return h.sum()

    def compute(device):
        w, u = (gl.random.normal(shape, 0, 0.1, device=device) for shape in ((32, 32), (40, 32)))
        return mode(gl.value_and_grad(settled, (0, 1)))(w, u)

    assert_alike(compute, 1e-4)
    assert capsys.readouterr().out == "30 trips\n" * 2


def test_a_pullback_can_be_compiled_later():
    _, pullback = gl.vjp(lambda x: x * x, gl.arange(3.0, device="cuda"))
    assert gl.jit(pullback)(gl.ones(3, device="cuda"))[0].tolist() == [0, 2, 4]


def test_the_packed_reset(mode, rng):
    sequences = [uniform(rng, (length, 2)) for length in (3, 1, 4, 2)]
    delayed = mode(gl.sequence.past_value)(gl.sequence.pack(sequences, streams=2).to_device("cuda"))
    assert delayed.device == "cuda"
    for found, sequence in zip(delayed.unpack(), sequences, strict=True):
        assert_close(found, np.concat([np.full((1, 2), 0.1), sequence[:-1]]))


class Masked(nn.Module):
    """It makes tensors of its own, and holds constants, without naming a device."""

    def __init__(self):
        self.layer, self.scales = nn.Linear(4, 4), {"fixed": (gl.arange(4.0), 2)}
        self.graph = gl.sparse.csr(np.eye(3, dtype=np.float32)[::-1])

    def forward(self, x):
        return self.graph @ self.layer(x + gl.ones(4)) * self.scales["fixed"][0] + gl.random.uniform(4)


def _state_space():
    return nn.SparseStateSpace(
        gl.sparse.csr(gl.random.normal((12, 12)) * gl.random.bernoulli((12, 12))), 4, 2, 3
    )


MODELS = {
    "constants": (Masked, (3, 4)),
    "state space": (_state_space, (5, 4)),
    "lenet": (gl.models.LeNet, (2, 1, 28, 28)),
    "normalised": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, 2, groups=2), nn.BatchNorm2d(4), nn.AvgPool2d(2)),
        (3, 2, 9, 9),
    ),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), (5, 2, 3)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16), (3, 2, 8)),
}


@pytest.mark.parametrize("name", [*list(MODELS)[:3], *slow(*list(MODELS)[3:])])
def test_a_model_moves_with_its_optimiser_and_trains_alike(name, mode, rng):
    build, shape = MODELS[name]
    x = uniform(rng, shape)

    def train(device):
        model = build()
        optimizer = optim.SGD(model, 0.01, momentum=0.9)

        @mode
        def step():
            value, grads = gl.value_and_grad(lambda model: (gl.tree.leaves(model(x))[0] ** 3).mean())(model)
            optimizer.step(grads)
            return value, grads

        step()
        model.to_device(device)
        return step(), step()[0], gl.tree.leaves(model(x)), gl.tree.leaves(model, with_buffers=True)

    def in_one_piece(device):  # gradients that are zero but for rounding count as zero
        return gl.concat([gl.ravel(x).astype(float) for x in gl.tree.leaves(train(device))])

    assert_alike(in_one_piece, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda **device: nn.Linear(2, 3, **device),
        lambda **device: nn.Embedding(4, 2, 0, **device),
        lambda **device: nn.ConvTranspose2d(2, 3, 2, **device),
        lambda **device: nn.BatchNorm1d(2, **device),
        lambda **device: nn.GRU(2, 3, 2, **device),
        lambda **device: nn.SparseLinear(4, 3, **device),
        lambda **device: nn.TransformerEncoderLayer(4, 2, 8, **device),
    ],
)
def test_layers_take_a_device(build):
    assert_alike(lambda device: gl.tree.leaves(build(device=device), with_buffers=True))


@pytest.mark.parametrize("strategy", [None, ParameterServer(2)])
def test_fit_moves_its_batches_and_resumes_on_the_other_device(strategy, tmp_path, rng):
    x = uniform(rng, (24, 3))
    data = gl.asarray(x), (x.sum(1) > 0).astype(int)

    def train(*devices):
        for epochs, device in enumerate(devices, 1):
            gl.seed(0)
            model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2)).to_device(device)
            options = {"checkpoint": tmp_path / "-".join(devices), "strategy": strategy, "progress": False}
            gl.fit(
                model,
                nn.cross_entropy,
                optim.Adam(model),
                data,
                epochs=epochs,
                batch_size=8,
                validation=data,
                **options,
            )
        return gl.predict(model, data[0])

    assert_alike(lambda device: train(device, "cpu", device), 1e-4)


def test_a_model_on_the_gpu_is_saved_traced_and_exported(tmp_path, mode, rng):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Flatten(), nn.Softmax(-1)), uniform(rng, (2, 5, 3))
    expected = model(x)
    gl.save(model.to_device("cuda").state_dict(), tmp_path / "weights")
    model.load_state_dict(gl.load(tmp_path / "weights"))
    gl.onnx.save(gl.trace(model, *on_gpu(x)), tmp_path / "model.onnx", dynamic_batch=True)
    found = mode(gl.onnx.load(tmp_path / "model.onnx").to_device("cuda"))(x)
    assert found.device == "cuda"
    assert_close(found, expected)


def test_calls_from_several_threads_keep_apart():
    total = gl.jit(lambda x: (x @ x.T + 1).sum())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: total(gl.full((8, 8), float(n), device="cuda")).item(), range(40)))
    assert found == [64 * (8 * n * n + 1) for n in range(40)]


@pytest.fixture
def replayed(monkeypatch):
    """A list that grows whenever a captured graph is launched."""
    from gradloom.backends.cuda import device

    launched, capture = [], device.captured

    def counted(launches):
        graph = capture(launches)
        return lambda: launched.append(graph())

    monkeypatch.setattr(device, "captured", counted)
    return launched


def test_replayed_steps_read_new_data_rates_and_draws(replayed, rng):
    batches = uniform(rng, (40, 6, 5))

    def train(device):
        model = nn.Sequential(nn.Linear(5, 4), nn.Dropout(), nn.Linear(4, 1)).to_device(device)
        optimizer, x, losses = optim.Adam(model), gl.zeros((6, 5), device=device), []

        @gl.jit
        def step(x):
            value, grads = gl.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
            optimizer.step(grads)
            return value

        for number, batch in enumerate(batches):
            optimizer.lr, x[...] = 0.01 / (1 + number), batch
            losses.append(step(x).item())
        assert optimizer.state_dict()["steps"] == len(batches)
        return gl.asarray(losses, device=device), gl.tree.leaves(model)

    assert_alike(train)
    assert replayed


def test_a_replayed_call_still_checks_its_indices(replayed):
    table, indices = gl.arange(200.0, device="cuda"), gl.zeros(99, dtype=int, device="cuda")
    total = gl.jit(lambda table, indices: (table[indices] - table.mean()).sum())
    for index in [*range(30), 200, 3, -201, 5]:
        indices[7] = index
        if 0 <= index < 200:
            assert total(table, indices).item() == index - 99 * 99.5
        else:
            with pytest.raises(IndexError, match=f"index {index} is out of range"):
                total(table, indices)
    assert replayed


def test_a_call_that_branches_is_never_replayed(replayed):
    choose = gl.jit(lambda x: gl.cond(x.sum() > 0, lambda: (x - x.mean()).max() + 1, lambda: x.min()))
    x = gl.zeros(99, device="cuda")
    for number in [2] * 9 + [-2]:
        x[...] = number
        assert choose(x).item() == (1 if number > 0 else -2)
    assert not replayed


@pytest.mark.parametrize("dynamic", [None, True])
def test_threads_take_several_elements_each_beyond_the_largest_grid(dynamic, tune, rng):
    tune("gradloom.backends.cuda.code._MOST_BLOCKS", 2)
    double = gl.jit(lambda x: (x.T * 2 + 1, x.sum(1)), dynamic=dynamic)
    for rows in (700, 171, 5):
        x = uniform(rng, (rows, 3))
        for found, expected in zip(double(*on_gpu(x)), (x.T * 2 + 1, x.sum(1)), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("dtype", [gl.bfloat16, gl.float16])
def test_narrow_products_are_summed_in_float32(dtype, rng):
    a, b = (rng.integers(-8, 9, shape).astype(dtype) for shape in ((2, 7, 301), (301, 9)))
    expected = (a.astype(float) @ b.astype(float)).astype(dtype)
    assert np.array_equal(gl.jit(gl.matmul)(*on_gpu(a, b)), expected)
    assert np.array_equal(gl.jit(lambda a, b: a[:, 1:] @ b[:, ::2])(*on_gpu(a, b)), expected[:, 1:, ::2])


def test_explain_shows_launches_and_what_cupy_does():
    text = gl.explain(lambda x: gl.sort(gl.tanh(x @ x)), gl.ones((20, 20), device="cuda"))
    assert "contract tanh  (cuBLAS, 2×256 threads)" in text and "CuPy call-back: argsort" in text


def test_arithmetic_is_rounded_as_on_the_cpu():
    (kernel,) = plan_of(lambda x: gl.sqrt(x * x + 1) / x, gl.ones(9)).kernels
    text = ptx.translate(generate(kernel).source, 80).decode()
    assert all(f"{op}.rn.f32" in text for op in ("mul", "add", "sqrt", "div"))
    assert not any(word in text for word in ("approx", "ftz", "fma"))


@pytest.mark.slow
def test_the_commands(tmp_path, monkeypatch, capsys):
    def command(line):
        monkeypatch.setattr(sys, "argv", ["gradloom", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert not ended.value.code
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    assert "compiled for the GPU" in command("train lenet --epochs 2 --device cuda --out run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test_accuracy"] > 0.85
    assert command("evaluate run --device cuda") == command("evaluate run")
    np.save("x.npy", np.eye(28, dtype=np.float32)[None, None])
    assert command("predict run x.npy --device cuda") == command("predict run x.npy")
    command("export run model.onnx")
    for device in ("cpu", "cuda"):
        command(f"run model.onnx --input inputs=x.npy --device {device} --out {device}.npz")
    assert_close(*(np.load(f"{device}.npz")["probabilities"] for device in ("cuda", "cpu")), 1e-4)
