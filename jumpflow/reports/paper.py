"""A study's table, as a paper or a spreadsheet takes it. Whatever comes from a run stays text in each format."""

import csv
import io

from ..system.logs import inert, printable
from .results import Table, as_markdown, formatted, markdown_text
from .study import Study

DIGITS = 3
LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "–": "--", "\n": " ", "\t": " "},
}


def study_table(study: Study) -> Table:
    rows = []
    for group in study.groups:
        count = f"{len(group.runs)}" if group.runs[0].is_finished else f"{len(group.runs)} (unfinished)"
        pairs = [group.result(name) or (None, None) for name in study.results]
        cells = [formatted(mean, DIGITS, deviation) for mean, deviation in pairs]
        rows.append([*([group.name] if group.name else (study.cell(group, key) for key in study.keys)), count, *cells])
    return [*(["name"] if study.is_named else study.keys), "seeds", *study.results.values()], rows


def as_md(study: Study) -> str:
    return "\n\n".join([as_markdown(study_table(study)), *map(markdown_text, study.notes())]) + "\n"


def as_tex(study: Study) -> str:
    """A tabular for booktabs, to `\\input`. The notes follow it, and the one that belongs in a caption is a comment."""

    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    header, rows = study_table(study)
    meaning, *warnings = study.notes()
    columns = "l" * (len(header) - len(study.results) - 1) + "r" * (len(study.results) + 1)
    lines = [
        f"% Needs \\usepackage{{booktabs}}. {meaning}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        line(header),
    ]
    lines += [r"\midrule", *map(line, rows), r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {_latex(warning)}}}" for warning in warnings]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return "".join(LATEX.get(letter, letter) for letter in printable(text))


def as_csv(study: Study) -> str:
    """The table as CSV. Each result is two columns of numbers, and the warnings are in a last column."""
    file, warnings = io.StringIO(), " ".join(study.warnings())
    writer = csv.writer(file, lineterminator="\n")
    results = [f"{name}, {part}" for name in study.results.values() for part in ("mean", "standard deviation")]
    writer.writerow(map(_inert, [*["name"] * study.is_named, *study.keys, "seeds", "finished", *results, "notes"]))
    for group in study.groups:
        numbers = [number for name in study.results for number in group.result(name) or (None, None)]
        keys = [_inert(group.name)] if group.name else []
        keys += [_inert(study.cell(group, key)) for key in study.keys]
        writer.writerow([*keys, len(group.runs), group.runs[0].is_finished, *numbers, _inert(warnings)])
    return file.getvalue()


def _inert(text: str) -> str:
    return inert(printable(text))
