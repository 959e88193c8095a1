const SLIDES = {{ slides | tojson }};

// Return the URL's query parameters that filter and sort the slides.
function getListQuery() {
  const parameters = [...new URLSearchParams(location.search)];
  return new URLSearchParams(parameters.filter(([name]) => ["find", "flagged", "sort"].includes(name)));
}

// Return the analysed slides that match the URL's query, in its order. A sort that starts with "-" descends.
function selectSlides() {
  const query = getListQuery();
  const searchText = (query.get("find") ?? "").trim().toLowerCase();
  const listSearchTerms = (slide) => [slide.slide_id, slide.patient_id, slide.site, ...slide.flags, slide.used_in_training ? "training" : ""];
  const slides = SLIDES.filter(
    (slide) =>
      slide.status === "ok" &&
      listSearchTerms(slide).some((term) => (term ?? "").toLowerCase().includes(searchText)) &&
      (query.get("flagged") !== "1" || slide.flags.length),
  );
  const [, descending, column] = (query.get("sort") ?? "").match(/(-?)(.*)/s);
  const getSortKey = (slide) => (Object.hasOwn(slide, column) ? String(slide[column] ?? "") && slide[column] : "");
  const collator = new Intl.Collator("en", { numeric: true });
  const compareKeys = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  // Empty cells go last in either direction.
  return slides.sort((a, b) => (getSortKey(a) === "") - (getSortKey(b) === "") || (descending ? -1 : 1) * compareKeys(getSortKey(a), getSortKey(b)));
}
