"""Aggregate one slide's tissue and nuclei, apply the quality checks, and write its exports."""

from dataclasses import dataclass, replace
from pathlib import Path

from morphoslide.core.classes import IndexSettings
from morphoslide.export.exports import EXPORTS, ExportData
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import get_file_path
from morphoslide.workflow.study_config import StudyConfig, get_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("export/**",)

    slide_id: str
    tissue: Path
    cache: Path
    class_map: Path | None
    model: Path | UserFile | None  # for its cell types
    index_settings: IndexSettings
    nuclei: Path | None  # if an export needs them
    region: UserFile | None
    trusted: bool
    qupath_crops: bool | None
    summary: Path
    exports: dict[str, Path]

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        needs_nuclei = any(export.needs_nuclei for export in study.exports.values())
        region = study.slides[slide].export_region
        return cls(
            slide_id=study.slides[slide].slide_id,
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            cache=get_cache_path(study.segmenter, slide),
            class_map=paths.format_path(paths.CLASS_MAP, slide=slide) if study.classifies else None,
            model=study.model_file if study.has_model else None,
            index_settings=study.index_settings,
            region=UserFile.from_path(region) if region and study.settings.export_nuclei else None,
            nuclei=get_cache_path(study.settings.segmenter, slide) if needs_nuclei else None,
            trusted=study.slides[slide].trusted,
            qupath_crops=study.settings.qupath_crops,
            summary=paths.format_path(paths.SUMMARY, slide=slide),
            exports={
                name: paths.format_path(export.path, slide=slide) for name, export in study.exports.items()
            },
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.analysis import build_nuclei_table, classify_nuclei, summarise_slide
        from morphoslide.core import hdf5
        from morphoslide.model.file import read_metadata
        from morphoslide.slides.tissue_map import TissueMap
        from morphoslide.tissue.class_map import ClassMap

        export_data = ExportData(slide_id=self.slide_id)
        if reason := hdf5.read_exclusion_reason(self.cache):
            hdf5.write_exclusion(self.summary, reason)
        else:
            tissue_map = TissueMap.load(self.tissue)
            class_map = ClassMap.load(self.class_map) if self.class_map else None
            metadata = read_metadata(get_file_path(self.model)) if self.model else None
            cell_types = classify_nuclei(self.cache, metadata, self.index_settings)
            summary = summarise_slide(
                self.cache, tissue_map, class_map, cell_types, self.index_settings, trusted=self.trusted
            )
            summary.save(self.summary, cell_types)
            area = tissue_map.area
            export_data = ExportData(
                class_map,
                slide_id=self.slide_id,
                scan_mpp=area.mpp,
                origin=(0, 0) if self.qupath_crops is False else (area.x, area.y),
            )
            if self.nuclei and not hdf5.read_exclusion_reason(self.nuclei):
                # A method on paper B's patches has no nuclei in its cache.
                cell_types = cell_types or classify_nuclei(self.nuclei, metadata, self.index_settings)
                assert cell_types
                export_data = replace(
                    export_data,
                    nuclei=build_nuclei_table(self.nuclei, class_map, cell_types),
                    cache=self.nuclei,
                )
            if self.region:
                from morphoslide.annotations.reader import read_mask

                region = read_mask(self.region.path, area, qupath_crops=self.qupath_crops)
                export_data = replace(
                    export_data, region=region.resolve_geometry(tissue_map.materials, tissue_map.view)
                )
        for name, path in self.exports.items():
            EXPORTS[name].write(path, export_data)
