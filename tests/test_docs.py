"""The examples, and the code in the manual, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn, optim
from harness import run_python

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_shows(page, tmp_path):
    text = page.read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    printed = run_python("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *blocks, "print('finished')"]))
    assert printed.endswith("finished\n")
    assert all(line in printed for line in re.findall(r"^(.*)\(\.\.\.\)$", text, re.MULTILINE))


def test_the_guide_names_every_function():
    guide = " ".join(page.read_text("utf-8") for page in PAGES)
    functions = [name for name in gl.__all__ if type(getattr(gl, name)).__name__ == "function"]
    assert [name for name in functions if not re.search(rf"\b{name}\b|{name.split('_')[0]}_\*", guide)] == []


@pytest.mark.slow
def test_the_transformer_learns_with_no_call_back():
    printed = run_python((ROOT / "examples" / "char_transformer.py").read_text("utf-8"))
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[0] > 3 > 1.5 > losses[-1]
    assert "one native call\n" in printed


def resnet18_in_torch(weights, x):
    """The same network from PyTorch's functions."""

    def stage(x, conv, norm, stride):
        weight = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics)

    x = F.max_pool2d(stage(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = stage(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        shortcut = stage(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (stage(y, f"{block}.conv2", f"{block}.bn2", 1) + shortcut).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.slow
def test_pretrained_resnet18_matches_pytorch_and_trains_with_no_call_back(rng):
    from resnet18 import pretrained

    model, images = pretrained().eval(), rng.normal(size=(2, 3, 224, 224)).astype(np.float32)
    weights = {name: torch.tensor(np.asarray(tensor)) for name, tensor in model.state_dict().items()}
    expected = resnet18_in_torch(weights, torch.tensor(images)).numpy()
    for run in (model, gl.jit(model)):
        np.testing.assert_allclose(run(images), expected, rtol=0, atol=1e-3)

    optimizer, labels = optim.SGD(model.train(), lr=1e-3), np.array([1, 2])

    @gl.jit
    def step(x, y):
        value, grads = gl.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        optimizer.step(grads)
        return value

    assert step(images, labels).item() > step(images, labels).item()
    assert "call-back" not in gl.explain(step, images, labels)


def test_the_hand_written_training_loop_learns():
    printed = run_python((ROOT / "examples" / "own_training_loop.py").read_text("utf-8"))
    assert float(re.search(r"accuracy ([\d.]+)%, compiled 1 time", printed)[1]) > 90


@pytest.mark.slow
def test_the_recurrent_model_learns_from_packed_lines():
    printed = run_python((ROOT / "examples" / "packed_lines.py").read_text("utf-8"))
    assert float(re.search(r"held-out accuracy ([\d.]+)%", printed)[1]) > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pattern", "truth"),
    [("gaussian_process", r"noise (\S+)", [0.2]), ("diffrax_fit", r"\d\.\d\d", [1.5, 1, 1, 3])],
)
def test_the_scientific_examples_find_their_parameters_and_draw(name, pattern, truth, tmp_path):
    script = f"import os; os.chdir({str(tmp_path)!r})\n" + (ROOT / "examples" / f"{name}.py").read_text(
        "utf-8"
    )
    printed = run_python(script, MPLBACKEND="agg", PYTHONUTF8="1")
    assert list(map(float, re.findall(pattern, printed))) == pytest.approx(truth, rel=0.1)
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_fixed_points_two_gradients_agree():
    printed = run_python((ROOT / "examples" / "fixed_point.py").read_text("utf-8"))
    largest, difference = map(float, re.findall(r"largest \w+ ([\d.e-]+)", printed))
    assert difference < 1e-9 * largest


@pytest.mark.slow
def test_transfer_starts_ahead_of_training_from_scratch():
    printed = run_python((ROOT / "examples" / "transfer.py").read_text("utf-8"))
    _, transferred, fresh = (
        list(map(float, re.findall(r"([\d.]+)%", line))) for line in printed.splitlines()[1:]
    )
    assert transferred[0] > fresh[0] > 50


@pytest.mark.slow
def test_the_graph_helps_the_graph_network():
    printed = run_python((ROOT / "examples" / "graph_network.py").read_text("utf-8"))
    without, with_graph = map(float, re.findall(r"([\d.]+)%", printed))
    assert with_graph > without + 3 > 50


@pytest.mark.slow
def test_the_encoder_is_tuned_and_onnx_runtime_agrees():
    printed = run_python("from fine_tune_onnx import main; main()")
    assert float(re.search(r"ONNX Runtime says \[0 1\], and differs by (\S+)", printed)[1]) < 1e-4


@pytest.mark.slow
def test_a_pytorch_model_is_tuned_and_saved(tmp_path):
    printed = run_python(f"from fine_tune_pytorch import main; main({str(tmp_path)!r})")
    blame, praise = map(int, re.findall(r"(\d+)% praise", printed))
    assert blame < 35 and praise > 65


@pytest.mark.slow
def test_text_is_generated_with_two_compilations():
    printed = run_python("from generate_text import main; main('The capital of France is', 12)")
    assert re.match(r"The capital of France is \w+ .*with 2 compilations", printed, re.DOTALL)


@pytest.mark.slow
def test_lenet_learns_with_hand_written_gradients_and_aggregate():
    printed = run_python((ROOT / "examples" / "parameter_server.py").read_text("utf-8"))
    assert float(re.search(r"held-out accuracy ([\d.]+)%", printed)[1]) >= 95


def test_every_example_has_a_test():
    assert [
        path.name for path in ROOT.glob("examples/*.py") if path.stem not in Path(__file__).read_text()
    ] == []


@pytest.mark.slow
def test_the_tutorials_commands_run(tmp_path):
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    run_python(
        f"import os; os.chdir({str(tmp_path)!r})\n" + re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    )
    lines = re.findall(r"^gradloom ([^#\n]*)", text, re.MULTILINE)
    for line in lines:
        subprocess.run([sys.executable, "-m", "gradloom", *line.split()], cwd=tmp_path, check=True)
    assert len(lines) > 3 and (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    assert "gradloom.fit" in (tmp_path / "reference" / "index.html").read_text("utf-8")
