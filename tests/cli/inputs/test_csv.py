import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import confser as cs
from confser.cli.inputs.csv_files import CsvFile

TRAIN = "train run.json data.csv -o runs --epochs 2 --label kind"
FEATURES = ["a", "b", "größe"]


def define(outputs=3, loss=None):
    model = cs.Sequential([cs.Dense(outputs)], input=cs.FeedForward(3))
    training = cs.TrainingConfig(loss or cs.CrossEntropy(), cs.Adam(0.3), batch_size=8)
    Path("run.json").write_text(cs.to_json(cs.TrainerConfig(model, training)))
    return cs.Trainer(model, training)


def write(classes=("emu", "cat", "dög"), name="kind"):
    """Rows whose class is easy to learn."""
    indices = np.arange(48) % len(classes)
    x = np.random.default_rng(0).normal(0, 0.1, (48, 3)) + 3 * np.eye(3)[indices]
    frame = pd.DataFrame(x, columns=FEATURES)
    frame.insert(1, name, np.array(classes)[indices])
    frame.to_csv("data.csv", index=False)
    return frame


def table(text):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def frame(confser):
    define()
    return write()


FORMS = {
    "plain": str.encode,
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "bars and spaces": lambda text: text.replace(",", " | ").encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n\n,,,\n")).encode(),
    "empty columns": lambda text: text.replace("\n", ",,\n").encode(),
    "Excel's hint": lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
    "minus signs": lambda text: text.replace("-", "−").encode(),
    "split accents": lambda text: text.replace("ö", "o\u0308").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_trains_as_the_arrays_do(confser, frame, form):
    Path("data.csv").write_bytes(FORMS[form](frame.to_csv(index=False, lineterminator="\n")))
    assert confser(TRAIN).status == 0
    y = pd.get_dummies(frame["kind"]).to_numpy()
    expected = define().fit(frame[FEATURES].to_numpy(), y, epochs=2).predict(frame[FEATURES].to_numpy())
    found = table(confser("predict runs data.csv").out)
    assert list(found) == ["kind", "kind=cat", "kind=dög", "kind=emu"]
    assert list(found["kind"]) == list(frame["kind"])
    np.testing.assert_array_equal(found.iloc[:, 1:].to_numpy(np.float32), expected)


def test_decimal_commas_are_read_only_when_asked(confser, frame):
    confser(TRAIN)
    frame.to_csv("comma.csv", index=False, sep=";", decimal=",")
    assert "add --decimal-comma" in confser("predict runs comma.csv").err
    assert "leave out --decimal-comma" in confser("predict runs data.csv --decimal-comma").err
    assert confser("predict runs comma.csv --decimal-comma").out == confser("predict runs data.csv").out


@pytest.mark.parametrize(
    ("classes", "outputs", "loss"),
    [
        ((0, 1, 2), 3, cs.CrossEntropy()),
        ((10, -1, 2), 3, cs.CrossEntropy()),
        (('a "b", not "c"', "x=y", "two\nlines"), 3, cs.MSE()),
        (("yes", "no"), 1, cs.BinaryCrossEntropy()),
        (("yes", "no"), 1, cs.BinaryCrossEntropy(activation=cs.Sigmoid())),
        (("yes", "no"), 1, cs.Hinge()),
        ((True, False), 1, cs.BinaryCrossEntropy()),
        ((1, -1), 1, cs.Hinge()),
    ],
)
def test_classes_come_back_as_they_were_written(confser, classes, outputs, loss):
    define(outputs, loss)
    frame = write(classes)
    assert confser(TRAIN, "--epochs", 5).status == 0
    assert confser("predict runs data.csv -o out.csv").status == 0
    assert list(pd.read_csv("out.csv")["kind"]) == list(frame["kind"])
    assert confser("predict runs data.csv --json").json["labels"] == list(map(str, frame["kind"]))


@pytest.mark.parametrize("labels", [["p"], ["q", "p"]])
def test_quantities_keep_their_columns(confser, frame, labels):
    frame = frame[FEATURES].assign(**{name: frame["a"] * ord(name) for name in labels})
    frame.to_csv("data.csv", index=False)
    run = define(len(labels), cs.MSE()).fit(frame[FEATURES].to_numpy(), frame[labels].to_numpy(), epochs=2)
    confser("train run.json data.csv -o runs --epochs 2", *(f"--label={name}" for name in labels))
    found = table(confser("predict runs data.csv").out)
    assert list(found) == labels
    np.testing.assert_array_equal(found.to_numpy(np.float32), run.predict(frame[FEATURES].to_numpy()))


def test_columns_go_by_name(confser, frame):
    confser(TRAIN)
    confser(TRAIN, "-o", "whole", "--epochs", 4)
    frame.iloc[:, ::-1].assign(id="x").to_csv("other.csv", index=False)
    assert confser("predict runs other.csv").out == confser("predict runs data.csv").out
    resume = "train run.json other.csv -o runs --epochs 4"
    assert "has not had 'id'; add --ignore" in confser(resume).err
    assert confser(resume, "--ignore", "id").status == 0
    assert confser("predict runs data.csv").out == confser("predict whole data.csv").out
    frame.drop(columns="b").to_csv("other.csv", index=False)
    assert "but not 'b'" in confser("predict runs other.csv").err
    assert "but not 'b'" in confser(resume).err
    assert "the run learns 'kind', not 'a'" in confser(resume, "--label", "a").err


def test_a_class_may_be_spelt_as_any_equal_number(confser):
    define()
    write((5, 7, 10)).astype({"kind": float}).to_csv("floats.csv", index=False)
    confser(TRAIN)
    assert confser("train run.json floats.csv -o runs --epochs 3 --json").json["epoch"] == 3


def test_a_run_that_was_fitted_to_a_data_frame_finds_its_columns(confser, frame):
    x = frame[FEATURES].add_prefix(" ")
    run = define().fit(x, np.arange(48) % 3, epochs=1)
    run.save("run.h5")
    x.iloc[:, ::-1].to_csv("in.csv")
    confser("predict run.h5 in.csv -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), run.predict(x))


def test_validation_has_the_classes_of_training(confser, frame):
    frame[frame["kind"] == "emu"].to_csv("held.csv", index=False)
    options = ["--validation", "held.csv", "--set", 'evaluators=[{"@class": "confser.Accuracy"}]', "--json"]
    assert confser(TRAIN, *options).json["metrics"]["validation_accuracy"] == 1
    frame.replace("cat", "Cat").to_csv("held.csv", index=False)
    assert "held.csv, line 3, column 'kind': 'Cat' is not one of" in confser(TRAIN, *options).err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,cat,,3", "line 51, column 'b': the cell is empty"),
        (b"1,cat,NaN,3", "line 51, column 'b': 'NaN' is not a finite number"),
        (b"1_0,cat,2,3", "line 51, column 'a': '1_0' is not a finite number"),
        (b"1,,2,3", "line 51, column 'kind': the cell is empty"),
        (b"1,Cat,2,3", "the rarest is 'Cat', on line 51"),
        (b"1,d\xf6g,2,3", "line 51, column 'kind': 'd\ufffdg' is not Unicode"),
        (b"1,cat,2", "line 51: '1,cat,2' has 3 cells"),
        (b"1,cat,2,3,4", "line 51: '1,cat,2,3,4' has 5 cells"),
        (b'1,"cat,2,3\n1,cat,2,3', "line 51: unexpected end of data"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_saved(confser, frame, row, message):
    Path("data.csv").write_bytes(Path("data.csv").read_bytes() + b"\n" + row)
    outcome = confser(TRAIN)
    assert outcome.status == 1 and message in outcome.err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n", "has no rows"),
        ("1,2,3\n4,5,6\n", "the first row must name the columns"),
        (",a,b\n0,1,2\n", "a column has no name"),
        ("a,a,b\n0,1,2\n", "several columns have this name"),
        ("a,b,c,d\n0,1,2,3\n", "takes 3 features, but in.csv, line 1 has 4"),
    ],
)
def test_a_run_without_names_needs_a_header_that_fits(confser, text, message):
    define().save("run.h5")
    Path("in.csv").write_text(text)
    assert message in confser("predict run.h5 in.csv").err


def test_text_never_becomes_a_formula(confser):
    define()
    write(("=1+1", "-2+3", "a;@b\x1b"), name="+kind")
    confser("train run.json data.csv -o runs --epochs 2 --label +kind")
    confser("predict runs data.csv -o out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["'+kind", "'+kind=-2+3", "'+kind==1+1", "'+kind=a;'@b\x1b"]
    assert [row[0] for row in rows[:3]] == ["'=1+1", "'-2+3", "a;'@b\x1b"]
    assert confser("predict runs data.csv").out == Path("out.csv").read_text().replace("\x1b", r"\x1b")


def test_a_decimal_comma_is_not_taken_for_the_separator(tmp_path):
    (path := tmp_path / "a.csv").write_text("height, m;width, m\n1,5;2,5\n")
    cells = CsvFile(path, decimal_comma=True).read(["height, m", "width, m"])
    assert cells.numbers.tolist() == [[1.5, 2.5]]
