"""Encode each block of a nuclei cache as one vector."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.study_config import StudyConfig, get_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    cache: Path
    dictionary: Path | UserFile  # the study's dictionary, or the frozen model that contains one
    method: str
    vectors: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        dictionary = study.model_file if study.model_metadata else Path(paths.DICTIONARY)
        return cls(
            cache=get_cache_path(study.segmenter, slide),
            dictionary=dictionary,
            method=study.settings.method,
            vectors=paths.format_path(paths.ENCODED, slide=slide),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.analysis import encode_squares
        from morphoslide.core import hdf5
        from morphoslide.model.file import read_dictionary, read_model

        if reason := hdf5.read_exclusion_reason(self.cache):
            hdf5.write_exclusion(self.vectors, reason)
            return
        source = self.dictionary
        encoder = (
            read_model(source.path)[1]
            if isinstance(source, UserFile)
            else read_dictionary(source, self.method)
        )
        with hdf5.create_file(self.vectors, "vectors") as file:
            for vectors in encode_squares(self.cache, encoder, context.threads):
                hdf5.append_rows(file, "vectors", vectors)
