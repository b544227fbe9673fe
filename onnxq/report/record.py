"""What was recorded, and the commands that use it."""

from dataclasses import dataclass

from onnxq.recording.folder import Recorded
from onnxq.report.document import Bold, Document, Result, Section, Table, attributes, size_text

_HEADERS = ("Folder", "Model", "Runs", "Feeds kept", "Size")


@dataclass
class Recording(Recorded, Result):
    status: int = 0  # with which the program exited

    def entries(self) -> dict[str, object]:
        return attributes(self, "output", "models", "notes", "status")

    def document(self) -> Document:
        rows = [
            (m.data.name, m.model.name, f"{m.runs:,}", f"{m.feeds:,}", size_text(m.megabytes * 1e6))
            for m in self.models
            if m.runs
        ]
        commands = [Bold(model.command) for model in self.models if model.command]
        sections = [
            Section(
                [f"Recorded in {self.output}:", Table(_HEADERS, rows, (2, 3, 4))] if rows else []
            ),
            Section(["To quantize:", *commands] if commands else []),
        ]
        return Document(sections, self.notes)
