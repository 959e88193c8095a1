"""The whole report of a study whose names look like markup and formulas."""

import csv
import re
from html.parser import HTMLParser

from defusedxml.ElementTree import parse

from morphoslide.core.tables import read_table
from reports import CLASSES, MARKUP, UNSAFE_SLIDE_ID


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [re.split("[?#]", value)[0] for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text += data


def test_links_resolve_and_names_are_escaped(report):
    for path in report.rglob("*.html"):
        page = ParsedPage(path)
        assert "u" not in page.tags, path
        assert not re.search(r"\b(nan|None)\b", page.text), path
        assert [link for link in page.links if link != "data:," and not (path.parent / link).exists()] == []
    text = ParsedPage(report / "index.html").text
    assert all(name in text for name in (*CLASSES, UNSAFE_SLIDE_ID, f"{MARKUP}.svs"))
    names = {path.name for path in report.rglob("*")} - {".snakemake_timestamp"}
    assert [name for name in names if not re.fullmatch(r"\w[\w.-]*", name)] == []


def test_each_figure_is_valid_svg_beside_a_table_without_formulas(report):
    figures = {path.stem: path for path in (report / "figures").glob("*.svg")}
    assert {"composition", "by_site", "by_resolution", "cox", "cox_without_training", "confusion"} <= set(
        figures
    )
    assert set(CLASSES) <= set(parse(figures["composition"]).getroot().itertext())
    for path in figures.values():
        assert parse(path).find(".//{*}u") is None
        with path.with_suffix(".tsv").open(encoding="utf-8") as table:
            assert not [cell for row in csv.reader(table, delimiter="\t") for cell in row if cell[:1] == "="]


def test_exported_figure_names_its_patients_and_covariates(report):
    for name, subset_title in (
        ("cox", "All patients"),
        ("cox_without_training", "Without the patients used in training"),
    ):
        text = " ".join(" ".join(parse(report / f"figures/{name}.svg").getroot().itertext()).split())
        assert subset_title in text
        assert "adjusted for age" in text
        table = read_table(report / f"figures/{name}.tsv")
        assert set(zip(table["patients"], table["covariates"], strict=True)) == {(subset_title, "age")}


def test_slide_map_is_self_contained_with_fractions_and_scale(report):
    figure = parse(report / "slides/synthetic01/map.svg").getroot()
    fraction = read_table(report.parent / "slides.tsv").loc[0, f"fraction_{MARKUP}"]
    assert {f"{MARKUP}, {100 * fraction:.1f}\N{NO-BREAK SPACE}%", "200 µm"} <= set(figure.itertext())
    sources = [image.get("{http://www.w3.org/1999/xlink}href") for image in figure.findall(".//{*}image")]
    assert [source[:10] for source in sources] == ["data:image"] * 2
