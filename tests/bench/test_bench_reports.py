"""Reports as JSON, CSV, tables and plots, and comparing two of them."""

import csv
import io
import json
import xml.etree.ElementTree
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

import pjrt_async as pa
from pjrt_async.bench import Figure, Report

VERSION_1 = ROOT / "tests" / "data" / "bench-1.json"
TEXT = VERSION_1.read_text()


@pytest.fixture
def report():
    return Report.load(VERSION_1)


@pytest.fixture
def load(tmp_path):
    def load(data):
        (path := tmp_path / "old.json").write_bytes(data)
        return Report.load(path)

    return load


def named(report, name):
    return replace(report, setup=replace(report.setup, program=name))


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == pytest.approx(part)


def test_version_1_opens_with_all_that_it_holds(report, load):
    stored = json.loads(TEXT)
    assert stored.pop("version") == 1
    assert contains(json.loads(report.to_json()), stored)
    assert load(report.to_json().encode()) == report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_line_ends_and_byte_order_marks(report, load, encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)) == report


def test_every_setting_that_is_written_can_be_read(report, load):
    tiny = replace(report, setup=replace(report.setup, max_wait=1e-30))
    assert load(tiny.to_json().encode()).setup.max_wait == 0


@pytest.mark.parametrize("repeats", [(2.5e-4, 0.26), (1e-7, 1e5)])
def test_so_can_repeats_that_differ_widely(report, load, repeats):
    noisy = with_result(report, p99=Figure(0.18, repeats))
    assert noisy.results[0].p99.spread > 1e18
    assert load(noisy.to_json().encode()) == noisy
    assert "verdict" in str(report.compare(noisy))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        (TEXT[: len(TEXT) // 2], "not JSON: .* line"),
        ("[" * 100_000, "expected a report"),
        ("[]", 'lacks "format"'),
        (TEXT.replace('"version": 1', '"version": 2'), "its version is 2"),
        (TEXT.replace('"throughput"', '"throughpit"', 1), "results.0.throughput: Field required"),
        (TEXT.replace('"p99"', '"p98"', 1), "results.0.p99: Field required"),
        (TEXT.replace('"failed": 0', '"failed": "0"', 1), "results.0.failed"),
        (TEXT.replace('"value": ', '"value": -', 1), "out of range"),
        (TEXT.replace('"failed": 0', '"failed": NaN', 1), "out of range"),
        (TEXT.replace('"concurrency": 1', '"concurrency": null', 1), "a concurrency or a rate"),
        (TEXT + " " * (16 << 20), "more than 16,777,216 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_refused(load, text, cause):
    with pytest.raises(pa.InvalidArgument, match=f"old.json: .*{cause}"):
        load(text.encode())


def test_no_changed_value_gives_another_error(report, load):
    lines = TEXT.splitlines()
    values = ["null", "0", "1e18", "1e-18", "1e999", "true", '"\\ud800"', "[]", "{}"]

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(lines) - 1), st.sampled_from(values))
    def check(n, value):
        key, colon, _ = lines[n].rpartition('": ')
        line = key + colon + value + "," * lines[n].endswith(",")
        try:
            old = load("\n".join([*lines[:n], line, *lines[n + 1 :]]).encode())
        except pa.InvalidArgument:
            return
        assert "verdict" in str(report.compare(old))
        assert "calls/s" in str(old)

    check()


def with_result(report, **fields):
    return replace(report, results=(replace(report.results[0], **fields),), searches=())


def around(value, noise):
    return Figure(value, tuple(value * np.exp(np.linspace(-noise, noise, 5))))


@pytest.mark.parametrize(
    ("metric", "factor", "noise", "verdict"),
    [
        ("throughput", 0.7, 0.02, "worse"),
        ("throughput", 1.4, 0.02, "better"),
        ("p99", 1.4, 0.02, "worse"),
        ("p50", 0.7, 0.02, "better"),
        ("p99", 1.05, 0.001, "same"),
        ("p99", 1.4, 0.5, "unclear"),
    ],
)
def test_a_change_is_told_from_noise(report, metric, factor, noise, verdict):
    old, new = (with_result(report, **{metric: around(v, noise)}) for v in (1, factor))
    comparison = new.compare(old)
    assert {c.metric: c.verdict for c in comparison.changes}[metric] == verdict
    assert comparison.regressed == (verdict == "worse")


def test_noise_alone_is_seldom_a_regression(report):
    def draw(values):
        return with_result(report, p99=Figure(values.mean(), tuple(values)))

    pairs = np.random.default_rng(0).lognormal(0, 0.3, (300, 2, 5))
    assert sum(draw(new).compare(draw(old)).regressed for old, new in pairs) <= 3


def test_new_failures_and_a_lower_rate_are_regressions(report):
    assert with_result(report, failed=1).compare(with_result(report)).regressed
    search = report.searches[0]
    lower = replace(search, rate=search.rate / 3, missed_rate=search.rate / 2)
    assert replace(report, searches=(lower,)).compare(report).regressed
    assert not report.compare(report).regressed


def test_runs_that_answer_other_questions_are_not_compared(report):
    other = replace(report, setup=replace(report.setup, arguments=("int8[]",)))
    assert "Not comparable: arguments was" in str(other.compare(report))
    assert "no load in common" in str(with_result(report, concurrency=7).compare(report))
    assert "one repeat" in str(with_result(report, throughput=Figure(1, (1,))).compare(report))


def test_csv_has_a_row_for_each_result(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert [float(row["p99"]) for row in rows] == [result.p99.value for result in report.results]
    assert float(rows[0]["throughput_spread"]) == report.results[0].throughput.spread
    assert (rows[0]["program"], rows[0]["rate"]) == (report.setup.program, "")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", " =1", "007", "1e5", "3-4", "TRUE"])
def test_names_stay_text_in_a_spreadsheet(report, name):
    assert named(report, name).to_csv().splitlines()[1].startswith(f'"\'{name}",')


def test_a_name_stays_in_one_cell(report):
    assert named(report, 'a;=1,"\n=2').to_csv().splitlines()[1].startswith('"a;=1,""\\n=2",')


NAME = r"[bold]$\nope$ :smile: <b>&[/x]"


def test_names_stay_text_in_tables(report):
    text = str(named(with_result(report, contender=NAME), NAME + "\x1b[2J"))
    assert f"{NAME}\\x1b[2J(" in text
    assert f"| {NAME} |" in text


@pytest.mark.slow
def test_names_stay_text_in_plots(report, tmp_path):
    pytest.importorskip("matplotlib")
    named(report, NAME).plot(tmp_path / "plot.svg")
    text = "".join(xml.etree.ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert all(part in text for part in (NAME, "Open loop", "Closed loop", "to_thread, p99"))


@pytest.mark.slow  # matplotlib asks a child process for the fonts.
def test_an_open_loop_is_plotted_against_the_offered_rate(report, tmp_path):
    pytest.importorskip("matplotlib")
    first = next(result for result in report.results if result.rate)
    saturated = [replace(first, rate=r, throughput=Figure(90, (90,))) for r in (100, 900_000)]
    replace(report, results=tuple(saturated)).plot(tmp_path / "plot.svg")
    texts = set(xml.etree.ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"Calls offered a second", "800 k"} <= texts
