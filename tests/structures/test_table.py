"""Tables: the types of columns, files as people save them, and what users do with a trained table."""

import csv
import io
import json
import math
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pandas
import pytest
from support import read_jsonl

import jumpflow
from jumpflow import UserError
from jumpflow.config.data import Reading
from jumpflow.evaluation import table_metrics
from jumpflow.structures.columns import binned
from jumpflow.structures.table import Table


def fitted(text, name="table.csv", **options):
    """The structure as a run would store and open it, and the file's rows."""
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    rows = [example.record for example in Table.read(Path(name), Reading())]
    return Table(**json.loads(json.dumps(Table.fit(rows, **options)))), rows


def column_of(cells, **options):
    file = io.StringIO()
    csv.writer(file).writerows([["x", "other"], *([cell, "a"] for cell in cells * 4)])
    table, rows = fitted(file.getvalue(), **options)
    decoded = [table.decode(table.encode(row), np.random.default_rng(0)) for row in rows[: len(cells)]]
    written = table.write(decoded, ".tsv").decode()
    return [row["x"] for row in decoded], [row[0] for row in csv.reader(io.StringIO(written), delimiter="\t")][1:]


@pytest.mark.parametrize(
    ("cells", "values", "options"),
    [
        (["1", "-20", "?"], [1, -20, None], {}),
        (["1.50", "2.25", "NA"], [1.5, 2.25, None], {}),
        (["1,5", "2,0", "-"], [1.5, 2.0, None], {}),
        (["1,250", "3,400"], [1.25, 3.4], {"decimal": "comma"}),
        (["$1.50", "-$2.00"], [1.5, -2.0], {}),
        (["12%", "7%"], [12, 7], {}),
        (["007", "120", ""], ["007", "120", None], {}),
        (["12345678901234567890", "12345678901234567891"], ["12345678901234567890", "12345678901234567891"], {}),
        (["10115", "80331"], ["10115", "80331"], {"categories": ["x"]}),
        (["NA", "DE", "FR"], ["NA", "DE", "FR"], {}),
        (["None", "mild", "N/A"], ["None", "mild", None], {}),
        (["1", "2", "-999"], [1, 2, None], {"missing": [-999]}),
        (["2024-02-29", "1969-01-01", ""], [date(2024, 2, 29), date(1969, 1, 1), None], {}),
        (["13.01.2024", "02.03.2024"], [date(2024, 1, 13), date(2024, 3, 2)], {}),
        (["01/13/2024 08:30", "02/03/2024 17:00"], [datetime(2024, 1, 13, 8, 30), datetime(2024, 2, 3, 17)], {}),
        (["01/02/2024", "03/04/2024"], [date(2024, 2, 1), date(2024, 4, 3)], {"date_format": "%d/%m/%Y"}),
        (["2024-01-01T10:00:05Z"], [datetime(2024, 1, 1, 10, 0, 5, tzinfo=UTC)], {}),
    ],
)
def test_a_column_gives_typed_values_and_is_written_back_as_it_was_spelt(cells, values, options):
    found, written = column_of(cells, **options)
    assert found == values and list(map(type, found)) == list(map(type, values))
    assert written == cells


def test_thousands_are_told_from_decimals_by_the_column_or_else_by_the_table():
    assert column_of(["1,234.5", "20"])[0] == [1234.5, 20] and column_of(["1.234,5", "20"])[0] == [1234.5, 20]
    assert column_of(["(8.5)", "8.5-", "－８．５", "1\u202f000", "#DIV/0!"])[0] == [-8.5, -8.5, -8.5, 1000, None]
    table, rows = fitted("a;b\n" + "1.250;0,5\n3.400;1,5\n" * 4)
    assert table.tidy(rows[0]) == {"a": 1250, "b": 0.5}
    assert table.write([table.tidy(rows[0])], ".csv") == b"a;b\r\n1250;0,5\r\n"


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1,250", "3,400"], {}, "data.options.decimal"),
        (["01/02/2024", "03/04/2024"], {}, "day or the month first"),
        ([*map(str, range(30)), "<5"], {}, "'<5' is not a number"),
        ([*(f"2024-01-{day:02}" for day in range(1, 30)), "soon"], {}, "'soon' is not a date"),
        (["$1", "€2"], {}, "mixes units"),
        (["a", "b"], {"numbers": ["x"]}, "'a' is not a number"),
        (["a", "b"], {"categories": ["y"]}, "which is no column"),
    ],
)
def test_what_can_be_read_in_two_ways_is_asked_about(cells, options, message):
    with pytest.raises(UserError, match=message):
        column_of(cells, **options)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsize,kind\r\n" + "1.5,a\r\n2.5,b\r\n" * 3,
        "sep=;\nsize;kind\n" + "1,5;a\n2,5;b\n" * 3,
        "Sales of 2024\nDraft\n\nsize\tkind\n" + "1.5\ta\n2.5\tb\n" * 3 + "\n",
        "Sales,\n,\nsize ,kind \n" + "1.5,a\n2.5,b\n" * 3,
        "size, kind\n" + "1.5, a\n2.5, b \n" * 3,
        "size,kind,,\n" + "1.5,a,,\n2.5,b,,\n" * 3 + ",,,\n",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_rows(text):
    table, rows = fitted(text)
    assert list(map(table.tidy, rows)) == [{"size": 1.5, "kind": "a"}, {"size": 2.5, "kind": "b"}] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,a\n1,2,3\n", "several columns named 'a'"),
        ("1.5,x\n2.5,x\n3.5,y\n", "no header"),
        ("a,b\nx,1\nx,2\nTotal,3\n", "line 4 seems to hold the table's totals"),
        ("a\nb\nc\n", "Every column"),
    ],
)
def test_a_file_that_is_no_table_to_learn_from_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        fitted(text)


def test_ids_and_free_text_are_named_and_reach_neither_the_model_nor_its_checkpoint():
    lines = [
        f"{n},{n * 37 % 1000},secret{n}@example.org,{'note secret' + str(n) if n % 3 else 'none'},{n % 2}"
        for n in range(60)
    ]
    table, rows = fitted("\n".join([",customer_id,email,note,flag", *lines]))
    assert [column.name for column in table.modelled] == ["flag"]
    assert table.describe().count("not modelled") == 4 and "secret" not in json.dumps(Table.fit(rows))
    assert len(fitted("\n".join([",customer_id,email,note,flag", *lines]), categories=["email"])[0].modelled) == 2


def test_a_generated_cell_stays_text_in_a_spreadsheet_and_is_read_back():
    table, rows = fitted("=x,y\n" + "=1+1,-3\n@cmd,4\n" * 4)
    Path("out.csv").write_bytes(table.write(list(map(table.tidy, rows[:2])), ".csv"))
    assert Path("out.csv").read_text().split() == ["'=x,y", "'=1+1,-3", "'@cmd,4"]
    assert [table.tidy(each.record) for each in Table.read(Path("out.csv"), Reading())] == list(
        map(table.tidy, rows[:2])
    )


def test_bins_keep_a_frequent_value_and_the_distribution_and_give_no_single_number_away():
    rng = np.random.default_rng(0)
    numbers = np.concatenate([np.zeros(2000), rng.lognormal(5, 1, 3000).round(2)])
    table, rows = fitted("x,y\n" + "".join(f"{number},a\n" for number in numbers))
    drawn = np.array([table.decode(table.encode(row), rng)["x"] for row in rows])
    assert ((drawn == 0) == (numbers == 0)).all() and (drawn == drawn.round(2)).all()
    assert table_metrics.shape_error(drawn[:, None], numbers[:, None], [True]) < 0.005
    assert drawn.mean() == pytest.approx(numbers.mean(), rel=0.02)
    for count in (9, 40, 3000):
        bins = binned(distinct := rng.normal(size=count), 64)
        assert (
            min(((low <= distinct) & (distinct <= high)).sum() for low, high in zip(*bins.values(), strict=True)) >= 3
        )


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    is_child = rng.random(600) < 0.5
    return pandas.DataFrame(
        {
            "name": [f"person {n}" for n in range(600)],
            "group": np.where(is_child, "child", "adult"),
            "height": np.where(is_child, 100, 170) + rng.normal(0, 5, 600).round(1),
            "job": np.where(is_child | (rng.random(600) < 0.5), None, "baker"),
            "since": pandas.Timestamp("2020-01-01") + pandas.to_timedelta(rng.integers(900, size=600), "D"),
            "member": rng.random(600) < 0.3,
            "country": "here",
        }
    )


@pytest.fixture(scope="module")
def run(frame, tmp_path_factory, cache):
    keys = {"data.structure": "table", "work_dir": tmp_path_factory.mktemp("table") / "run", "model.hidden_size": 32}
    keys |= {"training.num_samples": 20, "training.eval_freq": 1000, "training.batch_size": 32, "optim.n_iters": 150}
    return jumpflow.train(keys | {"data.options.bins": 8}, records=frame)


def test_a_dataframe_is_learned_with_its_types_and_its_dependencies(run):
    rows = [sample.value for sample in run.sample(num_samples=300)]
    assert list(rows[0]) == ["name", "group", "height", "job", "since", "member", "country"]
    assert {tuple(type(row[name]) for name in ("name", "height", "since", "member")) for row in rows} == {
        (type(None), float, date, bool)
    }
    assert np.mean([(row["group"] == "child") == (row["height"] < 135) for row in rows]) > 0.9
    assert {row["job"] for row in rows} == {None, "baker"}


def test_given_cells_stay_as_they_are_and_steer_the_others(run):
    rows = [sample.value for sample in run.sample(num_samples=50, given={"height": 101.2345, "name": "Given"})]
    assert {(row["height"], row["name"]) for row in rows} == {(101.2345, "Given")}
    assert np.mean([row["group"] == "child" for row in rows]) > 0.9
    for given, message in (({"heigth": 1}, "Did you mean 'height'"), ({"group": "x"}, "no category 'x'")):
        with pytest.raises(UserError, match=message):
            run.sample(given=given)


def test_empty_cells_of_a_file_are_filled_with_values_that_are_not_missing(run, cli):
    Path("holes.csv").write_text("name,group,height,job\n" + "A,adult,,\nB,,171.5,?\n" * 10)
    cli("sample", f"work_dir={run.config.work_dir}", "prompt_file=holes.csv", "num_samples=1", "output=full.csv")
    full = pandas.read_csv("full.csv")
    assert list(full.name) == ["A", "B"] * 10 and set(full.job) == {"baker"} and not full.isna().any().any()
    assert set(full.height[1::2]) == {171.5} and full.height[::2].median() > 150


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl", "csv.gz"])
def test_samples_are_written_in_the_format_of_the_suffix_and_can_be_evaluated(run, cli, suffix):
    cli("sample", f"work_dir={run.config.work_dir}", "num_samples=20", "given.group=adult", f"output=new.{suffix}")
    structure = run._model.blueprint.structure
    rows = [structure.tidy(example.record) for example in Table.read(Path(f"new.{suffix}"), Reading())]
    assert rows == [sample.value for sample in run.sample(num_samples=20, given={"group": "adult"})]


def test_outliers_have_the_most_nats_and_what_cannot_be_encoded_has_infinitely_many(run, frame, cli):
    rows = frame[:20].copy()
    rows.loc[3, ["group", "height", "job"]] = ["child", 172.0, "baker"]
    rows.loc[5, "height"], rows.loc[7, "group"] = 900.0, "robot"
    nats = np.array([score.nats for score in run.score(rows)])
    assert np.flatnonzero(np.isinf(nats)).tolist() == [5, 7] and np.where(np.isinf(nats), 0, nats).argmax() == 3

    rows.to_csv("rows.csv", index=False)
    said = cli(
        "eval", f"work_dir={run.config.work_dir}", "data=rows.csv", "scores=scores.jsonl", "output=result.json"
    ).err
    lines = read_jsonl("scores.jsonl")
    assert "2 of 20 records cannot be encoded" in said and "height is 900" in lines[5]["impossible"]
    assert [line["document"] for line in lines] == list(range(20))
    assert [line["nats"] or math.inf for line in lines] == pytest.approx(nats.tolist(), rel=1e-4)


def test_the_metric_and_the_report_show_a_table_as_one(run, cli):
    cli("eval", f"work_dir={run.config.work_dir}", "metrics=table", "num_samples=400", "output=result.json")
    found = json.loads(Path("result.json").read_text())["table"]
    assert found["shape_error"] < 0.06 and found["trend_error"] < 0.12 and found["copies"] < 0.02
    cli("report", run.config.work_dir)
    assert "data:image/png;base64," in Path("report.html").read_text()


def test_the_errors_have_their_definitions():
    ours = np.array([[0, 0, 0], [1, 1, 0], [2, 2, 1], [3, 3, 1]], float)
    real = np.array([[2, 3, 0], [3, 2, 0], [4, 1, 0], [5, 0, 1]], float)
    is_number = np.array([True, True, False])
    assert table_metrics.shape_error(ours, real, is_number) == pytest.approx((0.5 + 0 + 0.25) / 3)
    assert table_metrics.trend_error(ours[:, :2], real[:, :2], is_number[:2]) == pytest.approx(1)
    assert table_metrics.trend_error(ours[:, 1:], real[:, 1:], is_number[1:]) == pytest.approx(0.75)


@pytest.mark.parametrize("held_out", [200, 2000])
@pytest.mark.parametrize("levels", [4, 10**6])
def test_closeness_is_a_half_for_new_rows_however_few_are_held_out_and_one_for_copies(held_out, levels):
    new, training, other = (
        np.random.default_rng(n).integers(levels, size=(size, 6)).astype(float)
        for n, size in enumerate((4000, 2000, held_out))
    )
    is_number = np.arange(6) < 4
    assert table_metrics.closer_to_training(new, training, other, is_number) == pytest.approx(0.5, abs=0.07)
    if levels > 4:
        assert table_metrics.closer_to_training(training, training, other, is_number) == 1


def test_rows_that_recur_in_both_sets_are_closer_to_neither():
    rows = np.arange(10.0)[:, None]
    assert table_metrics.closer_to_training(rows, rows.repeat(9, 0), rows, np.array([True])) == pytest.approx(0.5)
