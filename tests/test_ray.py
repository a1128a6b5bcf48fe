"""The parameter server on Ray."""

import json

import pytest

from harness import run_python, without_network


def test_the_guard_leaves_only_loopback():
    script = "print(*(line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line))"
    interfaces = run_python(script, prefix=without_network()).split()
    routes = (
        run_python("print(open('/proc/net/route').read())", prefix=without_network()).strip().splitlines()
    )
    assert "lo" in interfaces and all(route.split()[0] == "lo" for route in routes[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", ["on_a_ray_of_its_own", "modes_and_errors", "changes_and_placing", "faults_on_two_nodes"]
)
def test_scenario(scenario, tmp_path):
    script = f"import ray_scenarios; ray_scenarios.{scenario}(); print('held')"
    assert "held\n" in run_python(script, str(tmp_path), timeout=600, prefix=without_network())


@pytest.mark.slow
def test_workers_on_gpus():
    script = "import ray_scenarios; ray_scenarios.on_gpus(); print('held')"
    assert "held\n" in run_python(script, timeout=600, prefix=without_network())


@pytest.mark.slow
def test_the_command(tmp_path):
    arguments = f"train lenet --workers 2 --sync asp --backend ray --out {tmp_path}".split()
    run_python("from gradloom.cli import main; main()", *arguments, timeout=600, prefix=without_network())
    assert json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"] >= 0.95
