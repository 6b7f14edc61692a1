from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from icon_core.errors import IconError
from icon_pipeline.io import read_text

SAVED_AS = {"utf-8": "é日😀Ã©", "utf-8-sig": "é日😀", "utf-16": "é日😀", "cp1252": "éü€–"}


@pytest.mark.parametrize("encoding", SAVED_AS)
@given(data=st.data(), ending=st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_text_reads_back(encoding, data, ending):
    text = data.draw(st.text("a,<&$=\n", min_size=1, max_size=4)) + " ".join(
        data.draw(st.text(SAVED_AS[encoding], max_size=9))
    )
    Path("file").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_text(Path("file")) == text


@pytest.mark.parametrize("content", ["path,label".encode("utf-16-le"), b"\x89PNG\0\0"])
def test_other_bytes_are_refused(content):
    Path("file").write_bytes(content)
    with pytest.raises(IconError, match="Save it as UTF-8"):
        read_text(Path("file"))
