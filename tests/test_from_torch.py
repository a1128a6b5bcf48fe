"""`gl.from_torch` gives what the original gives, and trains it in place."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradloom as gl
from gradloom.distributed import ParameterServer
from torch_programs import PROGRAMS, assert_same, outcome


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def in_torch(nesting):
    return gl.tree.map(lambda x: torch.from_dlpack(x), nesting)


def network():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 3))


def images(count, side=5):
    return torch.randn(count, 2, side, side), torch.randint(3, (count,))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name, mode):
    inputs, module = (
        [torch.randn(4, 3, requires_grad=True) for _ in range(2)],
        gl.from_torch(Of(PROGRAMS[name])),
    )

    def total(x, y):
        results = module(x, y)
        return sum((z * gl.cos(gl.arange(z.size).reshape(z.shape))).sum() for z in results), results

    gradients, results = mode(gl.grad(total, (0, 1), has_aux=True))(*(x.detach().numpy() for x in inputs))
    assert_same(in_torch((results, gradients)), outcome(PROGRAMS[name], inputs))


def test_fit_trains_the_original_in_place():
    original, (x, y) = network(), images(10)
    original[0].bias.requires_grad = False
    expected, model = copy.deepcopy(original), gl.from_torch(original, x)
    gl.fit(
        model,
        gl.nn.cross_entropy,
        gl.optim.SGD(model, 0.1),
        (x.numpy(), y.numpy()),
        batch_size=4,
        shuffle=False,
        progress=False,
    )
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, labels in zip(x.split(4), y.split(4), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(expected(inputs), labels).backward()
        optimizer.step()
    assert_same(original.state_dict(), expected.state_dict())
    assert list(model.state_dict()) == list(expected.state_dict())
    assert_same(in_torch(gl.predict(model, x.numpy())), expected.eval()(x))


def test_it_follows_train_and_eval(mode):
    original, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5)).eval(), torch.randn(40, 3)
    model = gl.from_torch(original, x)
    run = mode(model)
    assert not model.training
    assert_same(in_torch(run(x.numpy())), original(x))
    model.train()
    assert not original.training and (np.asarray(run(x.numpy())) == 0).any()
    model[1].eval()
    assert_same(in_torch(run(x.numpy())), F.batch_norm(x, None, None, training=True))
    assert original[0].num_batches_tracked == 2


@dataclass
class Found:
    logits: torch.Tensor
    more: dict
    absent: None = None


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight, self.offset = self.table.weight, torch.randn(4)
        self.register_buffer("places", torch.arange(50), persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, ids, *, scale=1.0):
        self.seen = self.seen + ids.numel()
        hidden = self.table(ids) * scale + self.offset + self.places[: ids.shape[1], None].sin()
        if ids.shape[1] > 6:
            hidden = hidden[:, -6:]
        return Found(self.head(hidden), {"best": hidden.max(-1), "length": hidden.shape[1]})


def test_tied_weights_buffers_keywords_and_nested_results_at_any_size():
    original = Tied()
    expected, model = copy.deepcopy(original), gl.from_torch(original, torch.zeros(2, 3).long(), scale=2.0)
    assert list(model.parameters()) == [name for name, _ in original.named_parameters()]
    assert list(model.state_dict()) == list(original.state_dict())
    run = gl.jit(lambda ids: model(ids, scale=2.0))
    for shape in [(2, 3), (3, 4), (5, 5), (4, 2), (3, 9), (6, 12), (1, 1)]:
        ids = torch.randint(7, shape)
        found, wanted = run(ids.numpy()), expected(ids, scale=2.0)
        assert type(found) is Found and found.absent is None and found.more["length"] == wanted.more["length"]
        assert_same(
            in_torch([found.logits, found.more["best"].indices]), [wanted.logits, wanted.more["best"][1]]
        )
    assert original.seen == expected.seen and run.compilations == 4


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(3, 4, bias=False),
        pytest.param(lambda: nn.RNN(3, 4, nonlinearity="relu"), marks=pytest.mark.slow),
    ],
)
def test_recurrent_layers_are_loops(layer):
    original = layer()
    model = gl.from_torch(original, torch.randn(2, 5, 3))
    run = gl.jit(
        gl.value_and_grad(lambda model, x: sum((y**2).sum() for y in gl.tree.leaves(model(x)))), dynamic=True
    )
    for shape in (2, 5), (7, 3), (4, 11):
        x = torch.randn(*shape, 3)
        total = sum((y**2).sum() for y in gl.tree.leaves(original(x)))
        found, gradients = run(model, x.numpy())
        assert_same(
            in_torch([found, *gradients.values()]),
            [total, *torch.autograd.grad(total, original.parameters())],
        )
    assert run.compilations == 1


def test_transforms_and_autocast():
    original, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval(), torch.randn(3, 2, 5, 8)
    model, expected = gl.from_torch(original, x[0]), torch.stack([original(own) for own in x])
    assert_same(in_torch(gl.vmap(model)(x.numpy())), expected)
    with gl.autocast():
        narrow = in_torch(model(x[0]))
    assert 1e-4 < (narrow - expected[0]).abs().max() < 0.05
    assert_same(in_torch(model.astype(gl.float64)(x[0].double())), expected[0].double())


def test_it_runs_on_the_gpu(cuda):
    original, (x, _) = network().eval(), images(2)
    model = gl.from_torch(original, x).to_device(cuda)
    assert_same(in_torch(gl.jit(model)(gl.asarray(x.numpy(), device=cuda)).to_device("cpu")), original(x))


def test_it_is_exported_for_any_size(tmp_path):
    original, (x, _) = network().eval(), images(3, 7)
    gl.onnx.save(
        gl.trace(gl.from_torch(original, x), images(2, 7)[0].numpy()),
        tmp_path / "model.onnx",
        dynamic_batch=True,
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same(torch.from_numpy(found), original(x))


def test_copies_checkpoints_and_workers(tmp_path):
    original, (x, y) = network(), images(8)
    model = gl.from_torch(original, x)
    twin, before = pickle.loads(pickle.dumps(model)), copy.deepcopy(original.state_dict())
    options = {"data": (x.numpy(), y.numpy()), "batch_size": 4, "progress": False, "checkpoint": tmp_path}
    gl.fit(twin, gl.nn.cross_entropy, gl.optim.SGD(twin, 0.1), strategy=ParameterServer(2), **options)
    assert_same(original.state_dict(), before)
    gl.fit(model, gl.nn.cross_entropy, gl.optim.SGD(model, 0.1), strategy=ParameterServer(2), **options)
    assert_same(dict(original.state_dict()), in_torch(twin.state_dict()))
    assert not original[5].weight.equal(before["5.weight"])


def test_a_train_method_and_assignments_to_data():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.average = nn.BatchNorm1d(2), nn.Buffer(torch.zeros(2))

        def train(self, mode=True):
            super().train(mode).norm.eval()
            return self

        def forward(self, x):
            self.average.data = self.average * 0.5 + x[0]
            return self.norm(x) + self.average

    original, x = Averaging(), torch.randn(3, 2)
    expected, model = copy.deepcopy(original).train(), gl.from_torch(original, x).train()
    for _ in range(2):
        assert_same(in_torch(model(x)), expected(x))
    assert_same(original.state_dict(), expected.state_dict())
    original.norm.weight.data = torch.ones(2)
    with pytest.warns(UserWarning, match=r"norm\.weight has got other memory"):
        model(x)


def test_a_transformer_with_a_causal_mask():
    original, x = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True), torch.randn(2, 3, 4)
    masks = {"tgt_mask": original.generate_square_subsequent_mask(3), "src_key_padding_mask": x[..., 0] > 1}
    assert_same(in_torch(gl.from_torch(original)(x, x, **masks)), original(x, x, **masks))


def test_one_error_lists_all_missing_ops():
    with pytest.raises(NotImplementedError, match=r"no rule for aten\.cummax, aten\.special_zeta;"):
        gl.from_torch(Of(lambda x: torch.special.zeta(x, x).cummax(0)), torch.ones(3))


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got function"):
        gl.from_torch(lambda x: x)
    with pytest.raises(TypeError, match="a tensor on meta as weight"):
        gl.from_torch(nn.Linear(2, 2, device="meta"))
    with pytest.raises(NotImplementedError, match="depends on a tensor's values"):
        gl.from_torch(Of(lambda x: x if x.sum() > 0 else -x), torch.ones(3))
    with pytest.raises(RuntimeError, match="same reduction dim"):
        gl.from_torch(nn.Linear(2, 2), torch.ones(1, 2))(gl.ones((1, 3)))
