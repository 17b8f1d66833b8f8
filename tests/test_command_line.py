"""`python -m refluent`."""

import math

import pytest
import torch
from support.scripts import run_python

from refluent import __main__ as command
from refluent.backends import cache
from refluent.backends.cpu import toolchain


def test_the_report_checks_every_device(capsys):
    assert command.main([]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert str(cache.directory()) in report
    assert report.count("gradient   right") == 1 + torch.cuda.device_count()
    assert "schedules  cpu, resident, scan, chunked" in report


def test_the_benchmark_compares_five_workloads(capsys):
    assert command.main(["--benchmark"]) == 0
    rows = capsys.readouterr().out.split("times as fast\n")[1].splitlines()
    assert len(rows) == 5
    assert all(float(x) > 0 for row in rows for x in row.split()[-3:-1])


def test_clearing_the_cache_leaves_other_files(tmp_path):
    (tmp_path / "entry.refluent").write_bytes(b"code")
    (tmp_path / "notes.txt").touch()
    cleared = run_python("-m", "refluent", "--clear-cache", REFLUENT_CACHE_DIR=str(tmp_path))
    assert "Deleting 1 file(s)" in cleared.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_missing_compiler_fails_with_a_remedy(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(toolchain, "find_toolchain", toolchain.find_toolchain.__wrapped__)
    assert command.main([]) == 1
    report = capsys.readouterr().out
    assert "FAILED" in report
    assert "Correct CC" in report
    assert "Cache" in report


def test_a_wrong_result_fails(monkeypatch, capsys):
    def sum_of_cosines(x, total):
        total[0] = math.cos(x[0])

    monkeypatch.setattr(command, "_sum_of_sines", sum_of_cosines)
    assert command.main([]) == 1
    assert "is wrong by" in capsys.readouterr().out


def test_an_unknown_option_shows_the_usage(capsys):
    with pytest.raises(SystemExit):
        command.main(["--clean"])
    assert "--clear-cache" in capsys.readouterr().err
