"""The parameter server on Ray."""

import json

import pytest

from gradloom.distributed.ray_resources import reserved, room_on, with_share_of_cards
from harness import run_python, without_network


def test_the_guard_leaves_only_loopback():
    script = "print(*(line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line))"
    interfaces = run_python(script, prefix=without_network()).split()
    routes = (
        run_python("print(open('/proc/net/route').read())", prefix=without_network()).strip().splitlines()
    )
    assert "lo" in interfaces and all(route.split()[0] == "lo" for route in routes[1:])


@pytest.mark.parametrize("cards", [1, 2, 3, 8])
@pytest.mark.parametrize("workers", [1, 2, 3, 7, 1024])
def test_shares_of_cards_hold_all_workers_with_the_fewest_on_each(workers, cards):
    needs = reserved(with_share_of_cards({"max_restarts": 0}, workers, cards))
    assert list(needs) == ["GPU"]
    assert room_on({"GPU": cards}, needs) >= workers
    assert workers > 100 or (room_on({"GPU": 1}, needs) - 1) * cards < workers


def test_a_share_of_cards_changes_no_other_reservation():
    assert with_share_of_cards({"num_gpus": 0.25}, 2, cards=2) == {"num_gpus": 0.25}
    assert with_share_of_cards({"num_cpus": 4}, 2, cards=0) == {"num_cpus": 4}
    assert reserved(with_share_of_cards({"num_cpus": 4}, 2, cards=2)) == {"CPU": 4, "GPU": 1}
    assert reserved(with_share_of_cards({"resources": {"x": 2}}, 2, cards=2)) == {"CPU": 1, "GPU": 1, "x": 2}


def test_room_is_counted_as_ray_counts_it():
    assert room_on({"CPU": 8, "GPU": 2}, reserved({"num_gpus": 0.6})) == 2
    assert room_on({"CPU": 2, "GPU": 1}, reserved({"num_gpus": 0.25})) == 2  # each takes a core too
    assert room_on({"CPU": 0.3}, reserved({"num_cpus": 0.1})) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "on_a_ray_of_its_own",
        "modes_and_errors",
        "changes_and_placing",
        "broken_connections",
        "faults_on_two_nodes",
        "gpu_workers_with_options",
    ],
)
def test_scenario(scenario, tmp_path):
    script = f"import ray_scenarios; ray_scenarios.{scenario}(); print('held')"
    assert "held\n" in run_python(script, str(tmp_path), timeout=600, prefix=without_network())


@pytest.mark.slow
@pytest.mark.gpu
def test_workers_on_gpus():
    script = "import ray_scenarios; ray_scenarios.on_gpus(); print('held')"
    assert "held\n" in run_python(script, timeout=600, prefix=without_network())


@pytest.mark.slow
def test_the_command(tmp_path):
    arguments = f"train lenet --workers 2 --sync asp --backend ray --out {tmp_path}".split()
    run_python("from gradloom.cli import main; main()", *arguments, timeout=600, prefix=without_network())
    assert json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"] >= 0.95
