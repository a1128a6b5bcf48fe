"""Unchanged PyTorch models: training through the back end, fine-tuning through `from_torch`, and generating.

Each contender is a fork of this process, with empty caches. It has imported PyTorch, and has run no op.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from statistics import geometric_mean, median

import numpy as np
import torch
import transformers as hf

from benchmarks.families import FAMILIES, MINILM, SMALL
from benchmarks.workloads import THREADS

LENGTH, ROUNDS, ROUND_SECONDS = 128, 5, 0.5
BATCHES, TOKENS = 200, 64
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _serve(build, args, connection):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(GRADLOOM_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        torch.set_num_threads(THREADS)
        torch.manual_seed(0)
        call = build(*args)
        while connection.recv():
            started, result = time.perf_counter(), call()
            connection.send((time.perf_counter() - started, result))


@contextlib.contextmanager
def forked(build, *args):
    """It gives a function that calls what `build` made, and returns the seconds and the result."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(build, args, theirs))
    process.start()
    theirs.close()
    try:
        yield lambda: ours.send(True) or ours.recv()
    finally:
        ours.send(False)
        process.join()


def in_turns(build, contenders, *args):
    """For each: the seconds of its first call, the median of later ones, and its first result."""
    with contextlib.ExitStack() as stack:
        calls, firsts = {}, {}
        for who in contenders:
            calls[who] = stack.enter_context(forked(build, who, *args))
            firsts[who] = calls[who]()
        times = {who: [] for who in contenders}
        for _ in range(ROUNDS):
            for who, call in calls.items():
                time.sleep(0.1)  # the last one's threads stop spinning
                spent = []
                while sum(spent) < ROUND_SECONDS:
                    spent.append(call()[0])
                times[who] += spent
    return {who: (firsts[who][0], median(times[who]), firsts[who][1]) for who in contenders}


def training(backend, name):
    family = FAMILIES[name]
    model = family.build(SMALL).train()
    inputs, optimizer = (
        family.inputs(model, family.batch, LENGTH),
        torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
    )
    run = model if backend == "eager" else torch.compile(model, backend=backend)

    def step():
        optimizer.zero_grad()
        loss = run(**inputs).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def compare_backends(names):
    print("\n| Model | Eager | Inductor | Gradloom | Over eager | Over Inductor | First call | Inductor's |")
    print("|---" * 8 + "|")
    ratios = []
    for name in names:
        found = in_turns(training, ("eager", "inductor", "gradloom"), name)
        (_, eager, expected), (their_first, theirs, _), (first, ours, loss) = found.values()
        np.testing.assert_allclose(loss, expected, rtol=0.15)  # their dropout differs
        ratios.append((eager / ours, theirs / ours, first / their_first))
        times = " | ".join(f"{seconds * 1e3:.0f} ms" for seconds in (eager, theirs, ours))
        gains, firsts = f"{eager / ours:.2f}× | {theirs / ours:.2f}×", f"{first:.1f} s | {their_first:.1f} s"
        print(f"| {name} | {times} | {gains} | {firsts} |", flush=True)
    over_eager, over_inductor, share = map(geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | | | | {over_eager:.2f}× | {over_inductor:.2f}× | {share:.2f} of it | |")


def fine_tuning(who):
    model, rng = (
        hf.AutoModelForSequenceClassification.from_pretrained(MINILM).train(),
        np.random.default_rng(0),
    )
    batches = []
    for length in rng.integers(16, LENGTH + 1, BATCHES):
        ids, mask = (
            rng.integers(1000, 2000, (16, length)),
            np.arange(length) < rng.integers(8, length + 1, (16, 1)),
        )
        batches.append(
            {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": ids[:, 1] // 500 % 2}
        )

    def in_pytorch():
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
        for batch in batches:
            optimizer.zero_grad()
            loss = model(**{name: torch.from_numpy(x) for name, x in batch.items()}).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def in_gradloom():
        import gradloom as gl

        gl.set_num_threads(THREADS)
        converted = gl.from_torch(model, **batches[0])
        optimizer = gl.optim.AdamW(converted, 1e-4)

        @gl.jit
        def step(batch):
            loss, gradients = gl.value_and_grad(lambda model: model(**batch).loss)(converted)
            optimizer.step(gradients)
            return loss

        return [step(batch).item() for batch in batches]

    return in_pytorch if who == "eager" else in_gradloom


def compare_fine_tuning():
    seconds = {}
    for who in ("eager", "gradloom"):
        with forked(fine_tuning, who) as call:
            seconds[who], losses = call()
        first, last = np.mean(losses[:20]), np.mean(losses[-20:])
        print(f"fine-tuning, {who}: {seconds[who]:.1f} s, with a loss from {first:.2f} to {last:.2f}")
    print(f"fine-tuning: {seconds['eager'] / seconds['gradloom']:.2f}×", flush=True)


def generating(backend):
    model = hf.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.bfloat16)
    prompt = hf.AutoTokenizer.from_pretrained(CHAT)("The history of weaving begins with", return_tensors="pt")
    if backend != "eager":
        model.forward = torch.compile(model.forward, backend=backend)
    options = {
        "min_new_tokens": TOKENS,
        "max_new_tokens": TOKENS,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return lambda: torch.cat(model.generate(**prompt, **options, do_sample=False).logits).float().numpy()


def compare_generating():
    (_, eager, expected), (first, ours, logits) = in_turns(generating, ("eager", "gradloom")).values()
    # Once rounding has chosen another token, the texts go their own ways.
    shared = np.cumprod(logits.argmax(1) == expected.argmax(1)).sum()
    error = np.abs(logits - expected)[: shared + 1].max()
    print(
        f"generating: {TOKENS / ours:.1f} tokens/s against {TOKENS / eager:.1f}, {eager / ours:.2f}×, "
        f"after a first call of {first:.0f} s; {shared} tokens alike, with logits of up to "
        f"{np.abs(expected).max():.0f} that differ by at most {error:.2f}"
    )


def main(chosen):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if names := [name for name in FAMILIES if name in chosen]:
        compare_backends(names)
    if "fine-tuning" in chosen:
        compare_fine_tuning()
    if "generating" in chosen:
        compare_generating()


if __name__ == "__main__":
    main(sys.argv[1:] or [*FAMILIES, "fine-tuning", "generating"])
