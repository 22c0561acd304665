import os
import signal

import cv2
import pytest

from tassel_edge import Detector
from tassel_edge.field import count_field


@pytest.mark.parametrize(("threads", "expected_worker_threads"), [(1, [1]), (5, [2, 2])])
def test_workers_share_thread_limit(
    threads, expected_worker_threads, crop_bgr, tmp_path, monkeypatch
):
    for name in ("a.png", "b.png"):
        cv2.imwrite(str(tmp_path / name), crop_bgr[:128, :128])
    thread_counts = []
    from_config = Detector.from_config

    def record_thread_count(config):
        thread_counts.append(config.threads)
        return from_config(config)

    monkeypatch.setattr(Detector, "from_config", record_thread_count)

    count_field(tmp_path, threads=threads, backend="onnxruntime")

    assert thread_counts == [
        threads,
        *expected_worker_threads,
    ]  # the first detector plans the tasks


def test_cluster_result_is_unchanged_by_killed_worker(
    survey_photos, expected_tassels_csv, tmp_path
):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        pids_to_kill = [next(iter(client.run(os.getpid).values()))]

        def kill_worker(fraction):
            if fraction > 0.1 and pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        count_field(
            survey_photos[0].parent,
            tmp_path,
            backend="onnxruntime",
            scheduler=cluster.scheduler_address,
            on_progress=kill_worker,
        )

    assert not pids_to_kill
    assert (tmp_path / "tassels.csv").read_text() == expected_tassels_csv
