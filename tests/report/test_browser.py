"""The report in Chromium, from files and through `morphoslide view`."""

import re
import shutil
from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from morphoslide.core.tables import read_table
from morphoslide.tissue.class_map import ClassMap
from reports import CLASSES, FORMULA, MARKUP, UNSAFE_SLIDE_ID, serve_report

pytestmark = pytest.mark.system
DISABLED_FEATURES = ("quic", "gpu", "background-networking", "component-update", "sync")
SLIDE = "slides/synthetic02/index.html"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in DISABLED_FEATURES]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module", params=["file", "server"])
def base_url(request, report):
    with ExitStack() as stack:
        yield (
            stack.enter_context(serve_report(report.parents[1]))
            if request.param == "server"
            else f"{report.as_uri()}/"
        )


@contextmanager
def open_cohort_page(browser, base_url):
    """Yield the cohort page. Fail on any console message, script error, failed load or external request."""
    page = browser.new_page(base_url=base_url, offline=base_url.startswith("file:"), has_touch=True)
    faults = []
    for event in ("console", "pageerror"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or faults.append(request))
    page.on("request", lambda request: request.url.startswith((base_url, "data:")) or faults.append(request))
    page.goto("index.html")
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser, base_url):
    with open_cohort_page(browser, base_url) as page:
        yield page


def wait_for_stage(page):
    page.locator("#stage[data-ready]").wait_for()
    page.locator("#stage").scroll_into_view_if_needed()
    return page.locator("#stage")


def parse_query_numbers(page, name):
    return [float(value) for value in parse_qs(urlsplit(page.url).query)[name][0].split(",")]


def get_view_after(page, action):
    """Run `action`, wait for the view to change and settle, and return its x, y and microns per pixel."""
    before = page.evaluate("urlQuery.get('view')")
    action()
    page.wait_for_timeout(500)
    expect(page).not_to_have_url(re.compile(f"view={before}(&|#|$)" if before else "^(?!.*view=)"))
    return parse_query_numbers(page, "view")


def visit_every_page(page, report):
    for path in report.rglob("*.html"):
        page.goto(str(path.relative_to(report)))
        page.evaluate(
            "Promise.all([...document.images].map(image => (image.loading = 'eager', image.decode())))"
        )
        if page.locator("#stage").count():
            wait_for_stage(page).click()
            expect(page.locator("#readout")).to_contain_text(re.compile(r"x \d+, y \d+"))
            for option in page.locator("[data-parameter=map] option").all():
                page.get_by_label("Map").select_option(option.get_attribute("value"))
        assert page.locator("u").count() == 0
        assert not re.search(
            r"\b(nan|NaN|None\b.|null|undefined)", page.inner_text("main").replace("None\n", "")
        ), path
        for width in (768, 1280):
            page.set_viewport_size({"width": width, "height": 720})
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path


def test_every_page_works_at_both_widths(page, report):
    visit_every_page(page, report)


@pytest.mark.parametrize("kind", ["no model", "frozen model", "patch method"])
def test_every_page_works_for_other_study_kinds(browser, subprocess_study, kind):
    # Snakemake cannot run in this process, inside Playwright's event loop.
    study = subprocess_study
    if kind == "no model":
        study.read_sheet().drop(columns="annotation").to_csv(study / "config/slides.tsv", sep="\t")
    shutil.copy(study / "results/model.h5", study / "frozen.h5")
    configs = {"frozen model": {"model": "frozen.h5"}, "patch method": {"method": "patch-svm-linear"}}
    study.run(**configs.get(kind, {}))
    with serve_report(study.path) as address:
        for base_url in (address, f"{(study / 'results/report').as_uri()}/"):
            with open_cohort_page(browser, base_url) as page:
                visit_every_page(page, study / "results/report")
                page.goto(f"{SLIDE}?view=900,900,0.5")
                wait_for_stage(page)
                assert page.locator("#outlines").count() == (kind != "patch method")
                page.wait_for_load_state("networkidle")


def test_back_navigation_restores_menu_figure_and_counts(page, report):
    patients = read_table(report.parent / "survival/patients.tsv")
    section = page.locator("[data-group=patients]:visible")

    def count_statuses(table):
        return [str((table["follow_up"] == status).sum()) for status in ("event", "censored")]

    expect(section.locator(".tiles dd")).to_have_text(count_statuses(patients))
    page.select_option("#subset", index=1)
    page.get_by_label("Group by").select_option("scan resolution")
    page.locator("figure svg a", has_text=UNSAFE_SLIDE_ID).locator("text").click()
    expect(page.locator("h1")).to_have_text(UNSAFE_SLIDE_ID)
    page.go_back()
    expect(page.locator("#subset")).to_have_value("1")
    expect(section.get_by_role("link", name="SVG").first).to_have_attribute(
        "href", "figures/cox_without_training.svg"
    )
    expect(section).to_contain_text("Logistic models of responded")
    expect(section.locator(".tiles dd")).to_have_text(count_statuses(patients.query("patient_id == 'P03'")))
    expect(page.locator("[data-group=batch]:visible")).to_contain_text("0.25 µm/px")


def test_back_navigation_restores_map_and_view(page):
    page.goto(SLIDE)
    view = get_view_after(page, wait_for_stage(page).dblclick)
    assert "pin=" not in page.url
    page.get_by_label("Map").select_option("drawn")
    page.get_by_role("link", name="Model").click()
    page.go_back()
    wait_for_stage(page)
    expect(page.get_by_label("Map")).to_have_value("drawn")
    expect(page.locator(".leaflet-classes-pane > *")).to_have_class([re.compile("drawn")])
    assert page.evaluate("[...toSlide(map.getCenter()), area.mpp / 2 ** map.getZoom()]") == pytest.approx(
        view, rel=0.01
    )


def test_slide_list_keeps_order_and_filter_across_navigation(page, report):
    slides = read_table(report.parent / "slides.tsv").query("status == 'ok'")
    links = page.locator("#slide-table tbody a")
    for ascending in (True, False):
        page.get_by_role("button", name="Nuclear density").click()
        ordered = slides.sort_values("nuclear_density", ascending=ascending)
        expect(links).to_have_text(list(ordered["slide_id"]))
    for text, expected in (
        (f"{slides['tissue_mm2'][0]:.3f}", []),
        ("york", ["inked"]),
        ("p01", ["synthetic01"]),
    ):
        page.fill("#search", text)
        expect(links).to_have_text(expected)
    page.fill("#search", FORMULA)
    expected = list(ordered.query("site == @FORMULA")["slide_id"])
    expect(links).to_have_text(expected)
    links.first.click()
    expect(page.locator("#neighbours")).to_have_text("1 of 2 Next →")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_have_text(expected[1])
    page.get_by_role("link", name="Cohort").click()
    expect(links).to_have_text(expected)
    expect(page.locator("#search")).to_have_value(FORMULA)


def test_slide_page_shows_patient_flags_and_exclusion(page):
    page.get_by_role("link", name="lost").click()
    expect(page.locator("#about dd")).to_have_text([MARKUP, "Leeds", "Excluded"])
    page.goto("slides/inked/index.html")
    expect(page.locator("#flags")).to_contain_text("pen It has ink on it.")
    expect(page.locator("#about dd")).to_contain_text(
        ["P03", "York", "Not used in training", UNSAFE_SLIDE_ID]
    )
    page.get_by_label("Map").select_option("tissue")
    expect(page.locator("table[data-group=map]:visible")).to_contain_text("Pen")
    page.goto(SLIDE)
    expect(page.locator("#about")).to_contain_text("Trained the model")
    wait_for_stage(page)
    assert page.evaluate("map.hasLayer(annotations) && annotations.getLayers().length") == 2 * len(CLASSES)


def test_drag_wheel_pinch_keys_and_the_locator_move_the_view(page):
    page.goto(f"{SLIDE}?view=900,900,1")
    box = wait_for_stage(page).bounding_box()
    x = box["x"] + box["width"] / 2
    y = box["y"] + box["height"] / 2

    def drag_view():
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x - 50, y, steps=5)
        page.wait_for_timeout(200)
        page.mouse.up()

    def pinch_view():
        send = page.context.new_cdp_session(page).send
        for kind, gap in (("touchStart", 30), ("touchMove", 45), ("touchMove", 60), ("touchEnd", 0)):
            points = [{"x": x + side * gap, "y": y} for side in (-1, 1) if gap]
            send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            page.wait_for_timeout(50)

    mpp = page.evaluate("area.mpp")
    assert get_view_after(page, drag_view) == pytest.approx([900 + 50 / mpp, 900, 1], rel=0.02)
    assert get_view_after(page, pinch_view)[2] == pytest.approx(0.5, rel=0.02)
    assert get_view_after(page, lambda: page.mouse.wheel(0, 100))[2] > 0.6
    view = parse_query_numbers(page, "view")
    before = view[2]
    assert get_view_after(page, lambda: page.locator("#stage").press("ArrowDown"))[1] > view[1]
    assert get_view_after(page, lambda: page.locator("#stage").press("+"))[2] == pytest.approx(
        before / 2, rel=0.01
    )
    assert get_view_after(page, page.locator("#locator").click)[0] == pytest.approx(
        page.evaluate("area.width / 2"), rel=0.02
    )
    bar = page.locator("#scale")
    assert bar.bounding_box()["width"] * before / 2 == pytest.approx(
        float(bar.inner_text().split()[0]), rel=0.02
    )
    page.locator("#stage").press("m")
    expect(page.locator(".leaflet-classes-pane > *")).to_have_count(0)


@pytest.mark.parametrize("gesture", ["hover", "tap", "Enter"])
def test_readout_shows_probabilities_of_both_models(page, report, gesture):
    final, held_out = (
        ClassMap.load(report.parent / f"work/{source}/synthetic02.h5").table()
        for source in ("maps", "held_out")
    )
    for row, patch in pd.concat([final.groupby("label").head(1), final.tail(1)]).iterrows():
        page.goto(f"{SLIDE}?view={patch['x'] + patch['width'] / 2},{patch['y'] + patch['height'] / 2},0.5")
        wait_for_stage(page).press(gesture) if gesture == "Enter" else getattr(
            wait_for_stage(page), gesture
        )()
        lines = [
            name + "".join(f"{100 * source[f'p_{name}'][row]:.0f} %" for source in (final, held_out))
            for name in CLASSES
        ]
        expect(page.locator("#readout tr:has(td)")).to_have_text(lines)
    page.evaluate("scrollBy(0, 40)")
    expect(page.locator("#readout")).to_be_visible(visible=gesture != "hover")


@pytest.mark.parametrize(
    ("start_page", "gallery"), [(SLIDE, ".gallery"), ("model.html", "#errors"), ("model.html", "#unsure")]
)
def test_picture_links_to_its_location_on_slide(page, start_page, gallery):
    page.goto(start_page)
    figure = page.locator(f"{gallery} figure").first
    corner = list(map(int, re.search(r"x (\d+), y (\d+)", figure.inner_text()).groups()))
    figure.locator(".picture").click()
    expect(page).to_have_url(re.compile("mark="))
    wait_for_stage(page)
    *position, width, _ = parse_query_numbers(page, "mark")
    side = 160 / page.evaluate("area.mpp")
    assert all(
        low <= coordinate <= low + side - width for low, coordinate in zip(corner, position, strict=True)
    )
    expect(page.locator("path.mark").first).to_be_in_viewport()
    expect(page.locator("#readout")).to_be_in_viewport()
    if gallery == "#errors":
        expect(page.get_by_label("Map")).to_have_value("held_out")
        expect(page.locator("#readout")).to_contain_text(
            "The final model was trained on this slide's annotations"
        )


def test_zoomed_view_shows_tiles_and_outlines_or_server_hint(page, base_url):
    page.goto(f"{SLIDE}?view=900,900,0.25")
    wait_for_stage(page)
    is_served = base_url.startswith("http")
    expect(page.locator("#closer")).to_be_visible(visible=not is_served)
    for kind in ("tissue", "nuclei"):
        expect(page.locator(f"img.leaflet-tile-loaded[src^={kind}]").first).to_be_attached(attached=is_served)
    expect(page.locator(".leaflet-nuclei-pane img").first).to_be_attached()
    page.uncheck("#outlines")
    expect(page.locator(".leaflet-nuclei-pane img")).to_have_count(0)
    expect(page.locator(".outlines").first).to_be_hidden()


def test_missing_slide_shows_message_and_overview(browser, study):
    (study / "slides/synthetic02.svs").unlink()
    with serve_report(study.path) as base_url, open_cohort_page(browser, base_url) as page:
        page.goto(f"{SLIDE}?view=900,900,0.5")
        wait_for_stage(page)
        expect(page.locator("#problem")).to_contain_text("synthetic02.svs is missing")
        expect(page.locator(".leaflet-stain-pane canvas").first).to_be_visible()


def test_printed_slide_keeps_aspect_ratio(page):
    page.goto(SLIDE)
    shape = wait_for_stage(page).bounding_box()
    page.emulate_media(media="print")
    page.set_viewport_size({"width": round(190 / 25.4 * 96), "height": 1000})
    printed = wait_for_stage(page).bounding_box()
    assert printed["x"] + printed["width"] <= page.viewport_size["width"]
    assert printed["width"] / printed["height"] == pytest.approx(shape["width"] / shape["height"], rel=0.01)


def test_viewer_reports_stopped_server(browser, report):
    page = browser.new_page()
    with serve_report(report.parents[1]) as base_url:
        page.goto(f"{base_url}{SLIDE}?view=900,900,0.25")
        wait_for_stage(page)
    wait_for_stage(page).press("+")
    expect(page.locator("#problem")).to_contain_text("The server has stopped.")
    page.close()


def test_cohort_page_fits_on_a4(page):
    page.set_viewport_size({"width": round(190 / 25.4 * 96), "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    is_overflowing = "node => node.getBoundingClientRect().right > innerWidth + 1"
    assert (
        page.locator("table, svg, p").evaluate_all(
            f"all => all.filter({is_overflowing}).map(node => node.outerHTML)"
        )
        == []
    )
    expect(page.locator("#slide-table th").last).to_have_css("position", "static")
    expect(page.locator("[data-group=patients]:visible")).to_have_count(2)
    expect(page.locator("details:not([open])")).to_have_count(0)
