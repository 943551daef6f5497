import io

import numpy as np
from astropy.io import fits
from hypothesis import example, given
from hypothesis import strategies as st

from lae_plugin.zcatalog.checksum import DataSum, serialize_header


@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=8))
@example([b"\xff" * 3, b"\xff" * 5])
@example([bytes(4)])
def test_checksums_of_chunks_of_any_length_verify_in_astropy(chunks):
    data_sum, content = DataSum(), b"".join(chunks)
    for chunk in chunks:
        data_sum.update(chunk)
    header = serialize_header(fits.PrimaryHDU(np.frombuffer(content, "u1")).header, data_sum)
    with fits.open(io.BytesIO(header + content.ljust(2880, b"\0"))) as hdus:
        assert (hdus[0].verify_datasum(), hdus[0].verify_checksum()) == (1, 1)
