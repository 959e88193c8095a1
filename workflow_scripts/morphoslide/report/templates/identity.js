// Show the slide's patient and role, and link to its neighbours in the filtered slide list.
{
  const detailList = document.querySelector("#about");
  const current = SLIDES.find(({ stem }) => stem === detailList.dataset.stem);
  const createLink = (slide, text, rel = "") =>
    createElement("a", { href: `../${slide.stem}/index.html`, search: getListQuery(), rel }, text);
  const addDetail = (name, ...value) => detailList.append(createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, ...value)));
  if (current) {
    addDetail("Patient", current.patient_id);
    addDetail("Site", current.site || "not given");
    if (current.sample_type || current.preparation) addDetail("Sample", [current.sample_type, current.preparation].filter(Boolean).join(", "));
    const training = current.used_in_training ? "Trained the model" : "Not used in training";
    const counts = current.in_patient_indices ? "counts" : "does not count";
    addDetail("Role", current.status === "ok" ? `${training}; ${counts} in its patient's indices` : "Excluded");
    const others = SLIDES.filter((slide) => slide !== current && slide.stem && slide.patient_id === current.patient_id);
    if (others.length) addDetail("The patient's other slides", ...others.flatMap((slide) => [createLink(slide, slide.slide_id), " "]));
  }
  document.querySelector("#back").search = getListQuery();
  const slides = selectSlides();
  const index = slides.indexOf(current);
  if (index >= 0)
    document.querySelector("#neighbours").append(
      index > 0 ? createLink(slides[index - 1], "← Previous", "prev") : "",
      ` ${index + 1} of ${slides.length} `,
      index + 1 < slides.length ? createLink(slides[index + 1], "Next →", "next") : "",
    );
}
