"""`allsum bench kernels`."""

import json

import pytest

from allsum import kernels
from allsum.bench.kernels.trials import TRIALS
from allsum.cli import main

SMALL = ["--shapes", "33x520", "--matrix", "64", "--vocabulary", "1000", "--rounds", "1"]


def bench(*arguments):
    return main(["bench", "kernels", *SMALL, *arguments])


@pytest.mark.parametrize(
    ("device", "dtype", "peer"),
    [
        ("cpu", "float32", "numpy"),
        ("cpu", "bfloat16", "pytorch"),
        pytest.param("cuda", "bfloat16", "pytorch", marks=pytest.mark.gpus(1)),
    ],
)
def test_every_kernel_is_timed_beside_a_peer_and_valid(device, dtype, peer, tmp_path, capsys):
    path = tmp_path / "kernels.json"
    assert bench("--device", device, "--dtype", dtype, "--json", str(path)) == 0
    rows = json.loads(path.read_text())["results"]
    assert {row["kernel"] for row in rows} == set(TRIALS)
    assert all(row["valid"] and row["allsum_us"] > 0 for row in rows)
    assert all(row[f"{peer}_us"] > 0 for row in rows if row["kernel"] != "host_time")
    assert len(capsys.readouterr().out.splitlines()) == len(rows) + 2


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("softmax", lambda real: lambda x: real(x) * 1.01),
        ("argmax", lambda real: lambda x: real(x) + 1),
        ("rms_norm_backward", lambda real: lambda *arrays: (real(*arrays)[0], arrays[2])),
        ("adamw_step", lambda real: lambda *arrays, **options: real(*arrays, **options | {"lr": 0.0})),
        ("top_k_sample", lambda real: lambda logits, seeds, k: real(logits, seeds, 4 * k)),
        ("sample", lambda real: lambda logits, seeds: real(logits, seeds, 0.0)),
    ],
)
def test_a_wrong_kernel_fails_the_run(name, wrong, monkeypatch, capsys):
    monkeypatch.setattr(kernels, name, wrong(getattr(kernels, name)))
    assert bench(name, "--device", "cpu") == 1
    assert f"wrong results from {name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["gelu"], 2, "there is no kernel 'gelu'; expected some of silu,"),
        (["--shapes", "0x4"], 2, "--shapes is '0x4'; expected ROWSxWIDTH"),
        (["--dtype", "int8"], 2, "--dtype is 'int8'; expected one of float16"),
        (["--device", "cuda:999"], 1, "CUDA not available"),
    ],
)
def test_bad_options_are_refused(arguments, status, message, capsys):
    assert bench(*arguments) == status
    assert message in capsys.readouterr().err
