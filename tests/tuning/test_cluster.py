"""The commands, on a real Dask cluster on this machine."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckbuilder.cli import main
from tuning.problems import UNFOLD

PROBLEMS = [UNFOLD.model_dump(mode="json") | {"batch": batch} for batch in (1, 2, 3)]


def command(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        main([*map(str, words), "--target", "host", "--json"])
    out, err = capsys.readouterr()
    assert ended.value.code == 0, err
    return json.loads(out)["problems"]


def kill_a_busy_worker(client):
    """Returns how many results it left unfinished."""
    pids, deadline = client.run(os.getpid), time.monotonic() + 60
    while time.monotonic() < deadline:
        for worker, tasks in client.processing().items():
            if busy := [task for task in tasks if "measure" in str(task)]:
                os.kill(pids[worker], signal.SIGKILL)
                return len(busy)
        time.sleep(0.005)
    return 0


@pytest.mark.full
def test_a_killed_worker_loses_nothing(tuning_file, tmp_path, capsys, needs, monkeypatch):
    needs("dask")
    from distributed import Client, LocalCluster

    source, bundle = tmp_path / "problems.json", tmp_path / "bundle"
    source.write_text(json.dumps(PROBLEMS))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        scheduler = "--scheduler", cluster.scheduler_address
        with ThreadPoolExecutor(1) as pool:
            killed = pool.submit(kill_a_busy_worker, client)
            tuned = command(capsys, "tune", source, *scheduler)
        assert killed.result() > 0
        compiled = command(capsys, "compile", source, "--out", bundle, *scheduler)
    assert [row["kernel"] for row in tuned] == [row["kernel"] for row in compiled]
    lines = tuning_file.read_text().splitlines()
    assert sorted(json.loads(line)["sizes"][0] for line in lines) == [1, 2, 3]

    tuning_file.write_text("\n".join(lines)[:-30])  # As if the command had been killed while writing.
    again = command(capsys, "tune", source)
    assert sum(row in tuned for row in again) >= 2
    assert len(tuning_file.read_text().splitlines()) == 4

    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    assert [row["kernels"] for row in command(capsys, "run", source, "--bundle", bundle)] == [
        [row["kernel"]] for row in compiled
    ]
