"""Recognizes saved sessions by content, so that `Session.save` overwrites no other file."""

from contextlib import closing
from pathlib import Path

from edgeinfer.checkpoint.config import parse_object
from edgeinfer.checkpoint.files import OpenFile
from edgeinfer.checkpoint.safetensors import read_safetensors_header
from edgeinfer.common.errors import CheckpointError
from edgeinfer.common.filesystem import FileFormat, reraise_os_error

FORMAT = "edgeinfer.session"
MAX_MANIFEST_BYTES = 1 << 16


def _is_session_file(path: Path) -> bool:
    """Reads only the header and the manifest, so a truncated session or one of a newer version also matches."""
    try:
        with closing(OpenFile(path)) as file:
            header, data_start = read_safetensors_header(file)
            match header:
                case {"manifest": {"data_offsets": [int(begin), int(end)]}} if 0 <= begin < end <= file.size:
                    manifest = file.read(data_start + begin, min(end - begin, MAX_MANIFEST_BYTES))
                    return parse_object(manifest, path).get("format") == FORMAT
    except CheckpointError as error:
        reraise_os_error(error)
    return False


SESSION_FILE_FORMAT = FileFormat("a saved session", _is_session_file)
