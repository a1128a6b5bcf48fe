"""Packed sequences, against each sequence alone and against PyTorch."""

import operator

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn as torch_rnn

import gradloom as gl
from gradloom import nn, optim, sequence
from gradloom.sequence import pack
from harness import assert_close, slow

LENGTHS = (5, 2, 0, 7, 1, 3)


def sequences(rng, *frame, lengths=LENGTHS):
    return [rng.normal(size=(length, *frame)) for length in lengths]


def same(ours, expected):
    for actual, reference in zip(gl.tree.leaves(ours), gl.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-11, strict=True)


def test_each_sequence_goes_into_the_first_stream_with_room():
    packed = pack([[1] * 3, [2] * 4, [], [3] * 2, [4], [5] * 2], steps=5)
    assert packed.data.T.tolist() == [[1, 1, 1, 3, 3], [2, 2, 2, 2, 4], [5, 5, 0, 0, 0]]
    assert packed.mask.tolist() == (packed.data > 0).tolist()
    assert (packed.lengths.tolist(), len(packed), packed.dtype) == ([3, 4, 0, 2, 1, 2], 6, gl.int64)
    assert packed.with_data(gl.ones((5, 3, 2))).data.sum().item() == 24


def test_any_sizes_hold_all_sequences(rng):
    for _ in range(60):
        lengths = rng.integers(0, rng.choice([1, 4, 40]), rng.integers(1, 30))
        given = [x.astype(np.int8) for x in sequences(rng, 2, 1, lengths=lengths)]
        for sizes in ({}, {"streams": int(rng.integers(1, 9))}, {"steps": 40}, {"streams": 30, "steps": 41}):
            packed = pack(given, **sizes)
            same(packed.unpack(), given)
            assert all(getattr(packed, name) == size for name, size in sizes.items())
            assert packed.mask.sum().item() == lengths.sum()


def test_places_are_run_time_data_and_only_frames_are_leaves(rng):
    totals = gl.jit(lambda packed: (sequence.sum(packed), packed * 2))
    for lengths in ((3, 1, 2), (1, 4, 1)):
        given = sequences(rng, lengths=lengths)
        found, doubled = totals(pack(given, 2, 4))
        same([found, doubled.unpack()], [np.array([x.sum() for x in given]), [2 * x for x in given]])
    assert (totals.compilations, [leaf.shape for leaf in gl.tree.leaves(doubled)]) == (1, [(4, 2)])
    same(gl.grad(lambda p: sequence.sum(p * p).sum())(doubled).unpack(), [4 * x for x in given])


def test_summaries(mode, rng):
    given = sequences(rng, 3)
    found = mode(lambda p: [f(p) for f in (sequence.first, sequence.last, sequence.sum, sequence.mean)])(
        pack(given)
    )
    rules = [lambda x: x[0], lambda x: x[-1], lambda x: x.sum(0), lambda x: x.mean(0)]
    same(found, [np.array([rule(x) if len(x) else np.zeros(3) for x in given]) for rule in rules])


@pytest.mark.parametrize(
    ("apply", "left", "right"),
    [
        (operator.gt, (4,), (4,)),
        (operator.ge, (), ()),
        (operator.mul, (), (4,)),  # as many features as rows, so that a wrong broadcast would pass unseen
        (operator.sub, (2, 4), (4,)),
        (operator.matmul, (4,), (4,)),
        (operator.matmul, (4,), (4, 3)),
    ],
)
def test_operators_pair_each_frame_with_its_own(apply, left, right, mode, rng):
    a, b = (sequences(rng, *frame, lengths=(2, 1)) for frame in (left, right))
    found = mode(apply)(pack(a, 2, 2), pack(b, 2, 2)).unpack()
    same(found, [np.array(list(map(apply, x, y))) for x, y in zip(a, b, strict=True)])


def test_a_tied_maximum_is_exact_and_shares_its_gradient(mode):
    given = [np.float32(x) for x in ([3e38, 3e38], [0.9] * 3, [np.inf, 1], [-np.inf] * 2)]
    assert mode(sequence.max)(pack(given)).tolist() == [x.max() for x in given]
    slopes = mode(gl.grad(lambda p: sequence.max(p).sum()))(pack(given))
    assert_close(gl.concat(slopes.unpack()), np.float32([0.5, 0.5, *[1 / 3] * 3, 1, 0, 0.5, 0.5]))


def test_the_softmax_of_unsigned_integers_does_not_wrap(mode):
    (found,) = mode(sequence.softmax)(pack([np.uint8([1, 2])])).unpack()
    assert_close(found, torch.tensor([1.0, 2]).softmax(0).numpy())


def test_a_transposed_convolution_takes_each_frame_as_an_image(mode, rng):
    given, weight = sequences(rng, 2, 3, 3, lengths=(2, 1)), rng.normal(size=(2, 3, 2, 2))
    expected = [torch.conv_transpose2d(torch.tensor(x), torch.tensor(weight)).numpy() for x in given]
    same(mode(nn.conv_transpose2d)(pack(given), weight).unpack(), expected)


def test_work_along_each_sequence_equals_that_on_it_alone(mode, rng):
    given = [x.round() for x in sequences(rng, 3)]  # with ties

    def packed(xs):
        p = pack(xs, streams=2)
        summed = p.with_padded(p.padded(8).cumsum(1))
        product = sequence.recur(lambda _, x: (None, x["a"] * x["b"]), None, {"a": p, "b": p + 1})[1]
        return (
            sequence.softmax(p) * sequence.spread(p, sequence.max(p)) + summed * (p != 0) + product[..., :1]
        ).unpack()

    def alone(xs):
        return [
            nn.softmax(x, 0) * x.max(0) + x.cumsum(0) * (x != 0) + (x * (x + 1))[:, :1] if len(x) else x
            for x in xs
        ]

    def with_gradient(function):
        return gl.grad(lambda xs: (gl.sin(gl.concat(ys := function(xs))).sum(), ys), has_aux=True)

    same(mode(with_gradient(packed))(given), with_gradient(alone)(given))


def delayed_alone(x, delay, initial, backwards):
    x = x[::-1] if backwards else x
    shifted = gl.concat([gl.broadcast_to(initial, (delay, 3)), x])[: len(x)]
    return shifted[::-1] if backwards else shifted


@pytest.mark.parametrize("function", [sequence.past_value, sequence.future_value])
@pytest.mark.parametrize(("delay", "shape"), [(1, ()), (2, (3,)), (3, (6, 3)), (20, (6, 1))])
def test_delays_and_their_gradients_equal_those_of_each_sequence_alone(function, delay, shape, mode, rng):
    given, initial = sequences(rng, 3), rng.normal(size=shape)

    def packed(xs, initial):
        ys = function(pack(xs, streams=2), delay, initial).unpack()
        return sum((gl.sin(y) * x).sum() for x, y in zip(xs, ys, strict=True)), ys

    def alone(xs, initial):
        backwards = function is sequence.future_value
        ys = [
            delayed_alone(x, delay, initial[n] if len(shape) > 1 else initial, backwards)
            for n, x in enumerate(xs)
        ]
        return sum((gl.sin(y) * x).sum() for x, y in zip(xs, ys, strict=True)), ys

    same(mode(gl.grad(packed, (0, 1), True))(given, initial), gl.grad(alone, (0, 1), True)(given, initial))


def test_the_reset_case_gives_a_tenth_at_every_start_and_else_the_previous_frame(mode, rng):
    lengths = [length for cut in range(3, 53, 5) for length in (cut, 100 - cut)]
    packed = pack([x.astype(np.float32) for x in sequences(rng, 100, lengths=lengths)], streams=10, steps=100)
    expected = np.roll(np.asarray(packed.data), 1, 0)
    expected[0] = expected[lengths[::2], range(10)] = 0.1
    by_loop = mode(lambda p: sequence.recur(lambda last, x: (x, last), gl.full(100, 0.1), p)[1])
    for run in (mode(sequence.past_value), by_loop):
        assert np.array_equal(run(packed).data, expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(3,), (6, 3)])
def test_a_users_cell_equals_each_sequence_alone(reverse, shape, mode, rng):
    def run(packing, weight, init, xs):
        def step(state, x):
            h = gl.tanh(state["h"] @ weight + x)
            return {"h": h, "count": state["count"] + 1}, gl.log(abs(h)) + 1 / x[..., :1]  # infinite in gaps

        if packing:
            last, ys = sequence.recur(step, {"h": init, "count": 0}, pack(xs, streams=2), reverse)
            last, ys = (last["h"], last["count"]), ys.unpack()
        else:
            starts = gl.broadcast_to(init, (6, 3))
            runs = [
                gl.scan(step, {"h": h, "count": 0}, x, reverse=reverse)
                for h, x in zip(starts, xs, strict=True)
            ]
            last, ys = [gl.stack([r[0][key] for r in runs]) for key in ("h", "count")], [r[1] for r in runs]
        return (last[0] ** 2).sum() + gl.sin(gl.concat(ys)).sum(), (last, ys)

    args, both = (
        (rng.normal(size=(3, 3)), rng.normal(size=shape), sequences(rng, 3)),
        gl.grad(run, (1, 2, 3), True),
    )
    same(mode(both)(True, *args), both(False, *args))


RECURRENT = {
    "RNN": lambda lib: lib.RNN(3, 4, 2, "relu", batch_first=True),
    "GRU": lambda lib: lib.GRU(3, 4, 2, bidirectional=True),
    "LSTM": lambda lib: lib.LSTM(3, 4),
    "projected LSTM": lambda lib: lib.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2),
}


def twins(build):
    ours, theirs = build(nn).astype(gl.float64), build(torch.nn).double()
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.parameters()) == [name for name, _ in theirs.named_parameters()]
    return ours, theirs


def check_with_torch(ours, theirs, run_ours, run_theirs, inputs, mode):
    """The outputs, and the gradient of their sines for the parameters and the inputs."""
    tensors = gl.tree.map(lambda x: torch.tensor(x, requires_grad=True), inputs)
    outputs = gl.tree.leaves(run_theirs(*tensors))
    wanted = [*theirs.parameters(), *gl.tree.leaves(tensors)]
    expected = torch.autograd.grad(sum(y.sin().sum() for y in outputs), wanted)

    def total(model, inputs):
        results = gl.tree.leaves(run_ours(*inputs))
        return sum(gl.sin(y).sum() for y in results), results

    same(
        mode(gl.grad(total, (0, 1), True))(ours, inputs), [x.detach().numpy() for x in (*expected, *outputs)]
    )


@pytest.mark.parametrize("form", ["packed", *slow("padded", "unbatched", "packed from zeros")])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_match_pytorch(name, form, mode, rng):
    ours, theirs = twins(RECURRENT[name])
    x = rng.normal(size=(5, 5, 3) if form != "unbatched" else (5, 3))
    state = gl.tree.map(lambda part: rng.normal(size=part.shape), theirs(torch.tensor(x))[1])
    if "packed" not in form:
        check_with_torch(ours, theirs, ours, theirs, (x, state), mode)
        return

    def run_ours(xs, state):
        output, last = ours(pack(xs, streams=2), state)
        return output.unpack(), last

    def run_theirs(xs, state):
        output, last = theirs(torch_rnn.pack_sequence(xs, enforce_sorted=False), state)
        return torch_rnn.unpack_sequence(output), last

    inputs = sequences(rng, 3, lengths=(2, 6, 1, 3, 4)), state if form == "packed" else None
    check_with_torch(ours, theirs, run_ours, run_theirs, inputs, mode)


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells_match_pytorch(name, mode, rng):
    ours, theirs = twins(lambda lib: getattr(lib, name)(3, 4))
    check_with_torch(
        ours,
        theirs,
        lambda x: ours(x, ours(x)),
        lambda x: theirs(x, theirs(x)),
        [rng.normal(size=(2, 3))],
        mode,
    )


def test_dropout_acts_between_layers_in_training_only():
    x = gl.random.normal((4, 2, 3))
    one, two = nn.GRU(3, 4, dropout=0.5), nn.GRU(3, 4, 2, dropout=0.5)
    repeats = [model(x)[0].tolist() == model(x)[0].tolist() for model in (one, two)]
    assert (repeats, two.eval()(x)[0].tolist() == two(x)[0].tolist()) == ([True, False], True)


def test_an_empty_sequence_keeps_its_initial_state(mode, rng):
    state = rng.normal(size=(1, 6, 4)).astype(np.float32)
    last = mode(nn.GRU(3, 4))(pack([x.astype(np.float32) for x in sequences(rng, 3)]), state)[1]
    assert (last == state).all((0, 2)).tolist() == [length == 0 for length in LENGTHS]


def test_windows_carry_state_and_history_but_no_gradient(mode, rng, tmp_path):
    given, model = sequences(rng, 3, lengths=(9, 2, 0, 13, 6)), nn.LSTM(3, 4, 2).astype(gl.float64)
    whole = pack(given, streams=2, steps=30)
    expected, last = model(sequence.past_value(whole, 5))

    @mode
    def advance(window, state, history):
        output, state = model(sequence.past_value(window, 5, history=history), state)
        return output, state, sequence.history(window, 5, history)

    carried, outputs = {"state": None, "history": None}, []
    for window in whole.windows(4):
        output, carried["state"], carried["history"] = advance(window, **carried)
        outputs.append(output.unpack())
        gl.save(carried, tmp_path / "carried")
        carried = gl.load(tmp_path / "carried")
    same(
        [[gl.concat(parts) for parts in zip(*outputs, strict=True)], carried["state"]],
        [expected.unpack(), last],
    )
    assert not gl.grad(lambda h: sequence.past_value(window, 5, history=h).data.sum())(
        carried["history"]
    ).any()


def test_gaps_count_in_no_layer_loss_gradient_or_statistic(mode, rng):
    tokens, labels = ([rng.integers(3, size=n) for n in LENGTHS] for _ in range(2))
    values, runs = sequences(rng, 3), []

    def loss(model, x, y, v):
        out = model(x)
        losses = [
            nn.cross_entropy(out, y, [1.0, 2, 3], ignore_index=1, label_smoothing=0.1),
            nn.mse_loss(1 - out * 2, v),
            nn.cross_entropy(out, nn.softmax(v)),
            nn.kl_div(nn.log_softmax(out), nn.softmax(v), reduction="batchmean"),
            nn.l1_loss(gl.exp(out), v + out, reduction="sum"),
        ]
        return sum(losses), [losses, gl.accuracy(out, y)]

    for join, wrap in ((pack, mode), (np.concatenate, lambda function: function)):
        gl.seed(0)
        layers = (
            nn.Embedding(3, 4),
            nn.Sigmoid(),
            nn.BatchNorm1d(4),
            nn.Linear(4, 3),
            nn.LayerNorm(3),
            nn.Flatten(),
        )
        model = nn.Sequential(*layers).astype(gl.float64)
        runs.append(
            [
                wrap(gl.grad(loss, has_aux=True))(model, *map(join, (tokens, labels, values))),
                model.state_dict(),
            ]
        )
    same(*runs)


def test_an_epoch_of_sentences_compiles_at_most_ten_times(rng):
    for spread in (0.4, 0.8):
        lengths = 1 + rng.lognormal(2.8, spread, 32 * 400 + 7).astype(int)
        total = gl.jit(lambda packed: packed.data.sum())
        for start in range(0, len(lengths), 32):
            batch = lengths[start : start + 32]
            assert total(pack([np.ones(length, np.int8) for length in batch])).item() == batch.sum()
        assert total.compilations <= 10


def test_fit_evaluate_and_predict_pack_lists_of_sequences(rng):
    class Tagger(nn.Module):
        def __init__(self):
            self.gru, self.head = nn.GRU(1, 8), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.gru(x)[0])

    inputs = sequences(rng, 1, lengths=rng.integers(3, 8, 96))
    tags = [(np.roll(x[:, 0], 1) > 0) * (np.arange(len(x)) > 0) * 1 for x in inputs]
    model = Tagger()
    gl.fit(model, nn.cross_entropy, optim.Adam(model, lr=0.05), (inputs, tags), epochs=25, progress=False)
    scores = gl.evaluate(model, nn.cross_entropy, (inputs, tags), batch_size=40, metrics=[gl.accuracy])
    logits = gl.concat(gl.predict(model, inputs, batch_size=96))
    assert scores["accuracy"] > 0.95
    assert_close(scores["loss"], nn.cross_entropy(logits, np.concat(tags)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: pack([[1, 2], [3, 4]], streams=1, steps=3), "need 2 streams"),
        (lambda p: pack([[1, 2]], steps=1), "does not fit"),
        (lambda p: pack([gl.ones((1, 2)), gl.ones((1, 3))]), "frames have one shape"),
        (lambda p: pack([]), "one or more"),
        (lambda p: p.with_data(gl.ones(3)), "as the first axes"),
        (lambda p: nn.softmax(p, 0), "runs over all sequences"),
        (lambda p: gl.scan(lambda c, x: (c, x), 0, p), "recur"),
        (lambda p: p.padded(1), "longer than 1"),
        (lambda p: gl.sum(p), "packed.map"),
        (lambda p: nn.mse_loss(p, p.data), "placed like"),
        (lambda p: pack([[1], [2, 3]], 1) + pack([[1, 2], [3]], 1), "1 frames that differ"),
        (lambda p: sequence.past_value(p), "look back before this window"),
        (lambda p: sequence.past_value(p, 2, history=gl.ones((1, 1, 3))), "a history of shape"),
        (lambda p: sequence.future_value(p), "look past this window"),
        (lambda p: nn.GRU(3, 2)(p), "continue from an earlier window"),
        (lambda p: nn.GRU(3, 2, bidirectional=True)(p, gl.ones((2, 1, 2))), "cannot run backwards"),
        (
            lambda p: nn.LSTM(3, 2)(p, gl.ones((1, 1, 2))),
            r"pair \(h, c\) of shapes \(1, 1, 2\) and \(1, 1, 2\)",
        ),
        (lambda p: nn.RNN(4, 2)(p.data), "last size is 4"),
        (lambda p: sequence.recur(lambda h, x: (h, x), gl.ones((5, 2)), p), "one for each of 1 sequences"),
    ],
)
def test_mistakes_are_explained(mistake, message, mode):
    with pytest.raises((ValueError, TypeError), match=message):
        mode(mistake)(pack([gl.ones((6, 3))]).windows(2)[1])


def test_a_number_to_the_power_of_each_frame():
    powers = 2 ** pack([[1.0, 3.0], [2.0]], streams=2)
    assert powers.data.tolist() == [[2, 4], [8, 0]]


def test_a_logarithm_before_a_product_has_a_finite_gradient(mode):
    p, w = pack([[[1.0], [2.0]], [[4.0]]]), gl.ones((1, 1))
    slope = mode(gl.grad(lambda w, p: sequence.sum(p.map(lambda r: gl.log(r) @ w)).sum()))(w, p)
    assert_close(slope, np.log([[8.0]]))


def _halving(x):
    return gl.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2 + x), (0, x * 0))[1]


# Each is infinite or NaN at a row of zeros, or would count one. There are as many features as rows.
ROW_FUNCTIONS = {
    "logarithm": lambda r, w: gl.log(r) @ w,
    "direction": lambda r, w: gl.tanh((r / gl.sqrt((r * r).sum(1, keepdims=True))) @ w),
    "convolution": lambda r, w: nn.max_pool2d(
        nn.conv2d(1 / r.reshape(-1, 1, 2, 4), w[None, None, :1, :2]), 2
    ),
    "sorted": lambda r, w: gl.sort(gl.log(r) @ w)[:, ::-1].cumsum(1) * r.argmax(1, keepdims=True),
    "picked": lambda r, w: (gl.log(r) @ w)[gl.arange(len(r)), r.argmin(1)],
    "folded": lambda r, w: (gl.log(r).reshape(-1, 2) @ w[:2]).reshape(len(r), -1),
    "mapped": lambda r, w: gl.vmap(lambda row: w @ gl.log(row) - row.mean())(r),
    "checkpointed": lambda r, w: gl.checkpoint(lambda x: nn.softmax(gl.log(x) @ w, 1))(r),
    "looped": lambda r, w: gl.scan(lambda c, x: (c * x, c), r[:, 0], (_halving(gl.log(r)) @ w).T)[1].T,
    "slope": lambda r, w: r - gl.grad(lambda x: (gl.log(x) @ w).sum())(r).mean(0),
    "centred": lambda r, w: r @ w - (r @ w).mean(0),
    "standardised": lambda r, w: ((gl.log(r) - gl.log(r).mean()) / r.std(0, ddof=1) + r.var()) @ w,
    "extremes": lambda r, w: (r @ w - (-r).max(0)) * r.min() * r.prod(0) * (r > 0).all(),
    "shares": lambda r, w: nn.softmax(r @ w, 0) + r / r.sum(0) + r / gl.linalg.vector_norm(r, axis=0),
    "attention": lambda r, w: nn.softmax(r @ w @ r.T, -1) @ r + r @ (r.T @ r),
    "running": lambda r, w: (r @ w).cumsum(0) + gl.einsum("ij->j", r) + gl.vecdot(r, r, axis=0),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_mapped_function_gives_what_it_would_on_the_real_rows_alone(name, mode, rng):
    p = pack([rng.uniform(0.5, 2, (n, 8)) for n in (2, 0, 3)], streams=2, steps=4)
    function, w, real = ROW_FUNCTIONS[name], rng.normal(size=(8, 8)), np.asarray(p.mask).ravel()

    def packed(p, w):
        rows = p.map(lambda r: function(r, w)).rows
        return gl.sin(rows).sum(), rows

    def alone(rows, w):
        return gl.sin(result := function(rows, w)).sum(), result

    (by_frames, by_weight), rows = mode(gl.grad(packed, (0, 1), True))(p, w)
    expected = gl.grad(alone, (0, 1), True)(p.rows[real], w)
    same([by_frames.rows[real], by_weight, rows[real]], expected)
    same(mode(packed)(p, w)[1], rows)
    assert not rows[~real].any()
    assert not by_frames.rows[~real].any()


@pytest.mark.parametrize(
    "function",
    [
        lambda r: r[::-1],
        lambda r: r - r[-1],
        lambda r: gl.roll(r, 1, 0),
        lambda r: gl.sort(r, 0),
        lambda r: r[(gl.arange(len(r)) + 1) % len(r)],
        lambda r: r - r.sum(0) / len(r),
        lambda r: r @ r.T,
        lambda r: r.T.reshape(r.shape),
        lambda r: gl.scan(lambda total, row: (total + row, total), r.sum(0), r)[1],
    ],
)
def test_a_mapped_function_may_mix_the_real_rows_in_any_way(function, mode, rng):
    p = pack([rng.normal(size=(n, 3)) for n in (2, 1)], streams=2, steps=4)
    real = np.asarray(p.mask).ravel()
    same(mode(lambda p: p.map(function))(p).rows[real], function(p.rows[real]))


def test_mixing_streams_in_a_compiled_branch_is_warned_of():
    def centred(state, rows):
        return state, gl.cond(rows.sum() > 0, lambda x: x - x.mean(0), lambda x: x, rows)

    with pytest.warns(UserWarning, match="mixes rows, in sum"):
        gl.jit(lambda p: sequence.recur(centred, gl.zeros(1), p))(pack([[1.0, 2.0], [4.0]]))


def test_a_batch_of_empty_sequences_has_a_zero_gradient(mode):
    def total(w, p):
        mapped = p.map(lambda r: gl.log(r / r.max(0) + r.mean()) @ w)
        state, ys = sequence.recur(lambda h, x: (h + gl.log(x) @ w,) * 2, gl.zeros(2), p)
        return mapped.data.sum() + ys.data.sum() + state.sum()

    assert not mode(gl.grad(total))(gl.ones((2, 2)), pack([gl.ones((0, 2))] * 2)).any()


@pytest.mark.parametrize("reverse", [False, True])
def test_gaps_bring_no_nan_to_the_weights_of_a_cell(reverse, mode, rng):
    given = [rng.uniform(0.5, 2, (n, 3)) for n in (0, 4, 1, 2)]
    init = rng.uniform(0.5, 2, (4, 3)) * [[0], [1], [1], [1]]

    def total(w, packing):
        def step(h, x):
            return (gl.sigmoid((gl.log(x) + gl.log(h)) @ w),) * 2

        if packing:
            return sequence.recur(step, init, pack(given, streams=3), reverse)[1].data.sum()
        return sum(gl.scan(step, init[n], given[n], reverse=reverse)[1].sum() for n in (1, 2, 3))

    w = rng.normal(size=(3, 3))
    same(mode(gl.grad(total))(w, True), gl.grad(total)(w, False))


def test_a_cell_that_mixes_streams_leaves_the_gaps_out_or_warns(mode):
    p = pack([[1.0, 2.0, 3.0], [5.0]], streams=3, steps=3)
    centred = mode(lambda p: sequence.recur(lambda _, x: (None, x - x.mean()), None, p)[1])(p)
    assert [x.tolist() for x in centred.unpack()] == [[-2, 0, 0], [2]]
    with pytest.warns(UserWarning, match="recur: the function mixes rows"):
        mode(lambda p: sequence.recur(lambda _, x: (None, x[::-1]), None, p)[1])(p)


def test_the_mean_of_huge_frames_is_finite(mode):
    assert mode(sequence.mean)(pack([np.float32([3e38, 3e38])])).tolist() == [np.float32(3e38)]


def test_a_layer_across_scalar_frames_leaves_the_gaps_out(mode):
    found = gl.concat(mode(nn.softmax)(pack([[1.0, 2.0], [4.0]])).unpack())
    assert_close(found, torch.tensor([1.0, 2, 4]).softmax(0).numpy())


def test_gaps_stay_out_under_vmap_and_jvp_and_on_the_gpu(mode, cuda):
    p, real = pack([[[1.0], [2.0]], [[4.0]]]), np.log([1, 2, 4])

    def total(w, p):
        return (p.map(lambda r: (gl.log(r) - gl.log(r).mean(0)) @ w).data ** 2).sum()

    w, squares = gl.ones((1, 1)), ((real - real.mean()) ** 2).sum()
    slopes = mode(gl.vmap(gl.grad(total), (0, None)))(gl.stack([w, 2 * w]), p)
    assert_close(slopes.ravel(), np.array([2, 4]) * squares)
    assert_close(mode(lambda p: gl.jvp(lambda w: total(w, p), (w,), (w,))[1])(p), 2 * squares)
    for function, expected in ((total, squares), (gl.grad(total), [[2 * squares]])):
        found = mode(function)(w.to_device(cuda), p.to_device(cuda))
        assert found.device == cuda
        assert_close(found, expected)
